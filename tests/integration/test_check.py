"""A check that fails, crashes or hangs does not stop the others."""

import sys

import pytest

import workbench
from workbench import __main__
from workbench.api.commands import check

# This is the real process, with other checks.
PROCESS = """
import os, sys, time, types
def broken_gpu(): raise RuntimeError("CUDA error: device-side assert triggered")
def find_device(asked):
    from workbench.types.errors import LaunchError
    if asked == "mps": raise LaunchError("There is no mps.")
    return "cpu"
checks = {
    "first": lambda: str(os.getpid()), "raises": lambda: 1 / 0, "second": lambda: str(os.getpid()),
    "breaks the GPU": broken_gpu, "third": lambda: str(os.getpid()),
    "crashes": os.abort, "hangs": lambda: time.sleep(99), "last": lambda: "hf_" + "a" * 30,
}
suite = sys.modules["workbench.device_checks.suite"] = types.ModuleType("suite")
suite.find_device, suite.checks_for = find_device, lambda *_: checks
from workbench.entrypoints.check import main
main()
"""


@pytest.fixture(autouse=True)
def other_checks(monkeypatch):
    real = check.entrypoint_command
    monkeypatch.setattr(
        check, "entrypoint_command", lambda *args: [sys.executable, "-c", PROCESS, *real(*args)[6:]]
    )


def test_every_check_gets_its_turn(monkeypatch):
    monkeypatch.setattr(check, "_CHECK_S", 4)
    report = workbench.check()
    frame = report.frame
    assert list(frame.index[frame.status == "failed"]) == ["raises", "breaks the GPU", "crashes", "hangs"]
    assert frame.detail["first"] == frame.detail["second"] != frame.detail["third"]
    for line in (
        "FAILED  raises: ZeroDivisionError",
        "FAILED  crashes: Its process died of signal 6",
        "FAILED  hangs: It took too long",
        "passed  last: [hidden]",
        "5 passed, 4 failed, 0 skipped",
    ):
        assert line in str(report)
    assert not report.passed


def test_the_command_exits_with_1_if_the_device_is_not_there(capsys):
    assert __main__.main(["check", "--device", "mps"]) == 1
    assert "FAILED  the device is found: There is no mps." in capsys.readouterr().out
    assert __main__.main(["check", "--device", "tpu"]) == 1
    assert "cuda:N" in capsys.readouterr().err
