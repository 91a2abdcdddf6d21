"""Launching, finding, replacing and stopping models."""

import os
import signal
import subprocess
import sys

import pytest

import workbench
from tests.support import eventually, is_gone, scripted_engine
from workbench.engines.rpc import messages


def test_a_worker_holds_the_model_and_goes_with_it(launch, folder):
    model = launch(folder, in_kernel=None)
    pid, stream = model.pid, model.stream("Hi", ignore_eos=True)
    assert (model.name, model.status) == ("my modèl", "ready")
    assert pid != os.getpid()
    assert model.requests().origin[0] == "trial"
    model.stop()
    assert is_gone(pid)
    assert (model.status, model.pid, model in workbench.models()) == ("stopped", None, False)
    for use in (lambda: stream.reply, lambda: model.ask("Hi")):
        with pytest.raises(workbench.WorkbenchError, match="stopped"):
            use()


def test_a_worker_ends_with_a_killed_parent_that_has_forked(scripted_folder):
    code = (
        "import os, sys, time, workbench\n"
        "pid = workbench.launch(sys.argv[1], engine='scripted').pid\n"
        "if child := os.fork(): print(pid, child, flush=True)\n"
        "time.sleep(60)\n"
    )
    with subprocess.Popen([sys.executable, "-c", code, scripted_folder], stdout=subprocess.PIPE) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        parent.kill()
    try:
        assert eventually(lambda: is_gone(worker), seconds=5)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_worker_of_another_version_is_refused(launch, folder, monkeypatch):
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 0)
    with pytest.raises(workbench.WorkbenchError, match="Restart the kernel"):
        launch(folder, in_kernel=None)


def test_launching_again_reuses_or_replaces(launch, folder):
    first = launch(folder)
    assert launch(f"{folder}/") is first
    with pytest.raises(workbench.WorkbenchError, match="more than the model's 8192"):
        launch(folder, context=10**6)
    assert first.status == "ready"

    second = launch(folder, context=512)
    scripted_engine.save(folder, seed=1)
    third = launch(folder, context=512)
    assert [model.status for model in (first, second, third)] == ["stopped", "stopped", "ready"]


def test_several_models_are_told_apart_by_name(launch, scripted_folder):
    one, two, other = (launch(scripted_folder, name=name) for name in ("Model-1", "Model-12", "Other"))
    assert workbench.models()[-3:] == [one, two, other]
    assert [workbench.get(name) for name in ("model-1", "MODEL-12", "o", None)] == [one, two, other, other]
    assert workbench.get(one) is one
    with pytest.raises(workbench.WorkbenchError, match="could be Model-1 or Model-12"):
        workbench.get("mod")
    with pytest.raises(workbench.WorkbenchError, match="Did you mean Other"):
        workbench.get("Othre")
