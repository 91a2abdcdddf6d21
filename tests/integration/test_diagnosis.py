"""How an error looks in a cell, and the doctor."""

import re
import sys
from types import SimpleNamespace

import workbench
from tests.support import scripted_engine
from workbench.engines import registry
from workbench.planning.machine import versions


def test_a_failure_is_three_lines_with_the_log_folded_below(bare_kernel, folder):
    scripted_engine.save(folder, load_error="<b>nonsense</b>")
    result = bare_kernel.run(f"%llm launch '{folder}' --engine scripted")
    assert [line.split()[0] for line in result.error_lines] == ["Workbench:", "Remedy:", "Error:"]
    folded = result.outputs[-1]["text/html"]
    assert ("<details class" in folded, "Traceback" in folded, "<b>nonsense" in folded) == (True, True, False)
    assert bare_kernel.value("workbench.get().status, workbench.get().pid") == ("failed", None)
    assert bare_kernel.ok("1").text == "1"


def test_the_doctor_names_conflicts_and_stale_imports_and_no_secret(monkeypatch):
    secrets = {"HF_TOKEN": "a-very-secret-token", "HTTPS_PROXY": "http://me:hunter2@127.0.0.1:9"}
    for name, value in (secrets | {"LD_PRELOAD": "", "HF_HOME": "/data/a-very-secret-token"}).items():
        monkeypatch.setenv(name, value)
    real = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: "0.0.1" if name == "tokenizers" else real(name))
    monkeypatch.setitem(sys.modules, "tokenizers", SimpleNamespace(__version__="0.22.0"))
    monkeypatch.setattr(registry, "names", lambda: ["sglang"])
    report = workbench.doctor()
    assert re.search(r"transformers \S+ needs tokenizers.*, and 0\.0\.1 is installed", report)
    expected = (
        "tokenizers 0.22.0 is imported",
        "sglang: not installed",
        "HF_TOKEN is set",
        " cores, ",
        "torch 2",
    )
    assert [text for text in expected if text not in report] == []
    assert not re.search("secret|hunter2", report)
