"""Known failures, how an error looks in a cell, and the doctor."""

import re
import sys
from types import SimpleNamespace

import pytest

import workbench
from tests.support import ROOT
from tests.support.checkpoints import edit_config
from tests.support.kernel import Kernel
from workbench.engines import diagnosis, registry
from workbench.planning.machine import versions
from workbench.types.errors import LaunchError

CHAINED = """
try:
    import a_native_library_that_is_gone
except ImportError as error:
    raise RuntimeError("Failed to import the engine. Look up to see why") from error
"""


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    kernel.ok("%load_ext workbench\nimport os, sys, workbench")
    yield kernel
    kernel.close()


def lines_of(error):
    return re.sub(r"\x1b\[\d+m", "", error).splitlines()


@pytest.mark.parametrize("known", diagnosis.known_failures(), ids=lambda known: known.example[:30])
def test_each_known_failure_is_recognized_and_can_be_searched_for(known):
    for evidence in (
        RuntimeError(known.example),
        ["INFO starting", f"(Worker pid=1) \x1b[31m{known.example}"],
    ):
        error = diagnosis.diagnose(LaunchError, "Loading failed", evidence, "vllm")
        assert (error.cause, "{" in error.remedy) == (f"Loading failed: {known.cause}.", False)
        assert known.example in error.detail
    assert known.example in (ROOT / "docs" / "troubleshooting.md").read_text()


def test_warnings_are_no_cause_and_an_unknown_error_is_quoted():
    log = ["WARNING No module named 'flash_attn'", "ValueError: " + "x" * 999, "RuntimeError: See above."]
    error = diagnosis.diagnose(LaunchError, "vllm exited", log, "vllm")
    assert (error.cause, error.detail[:13], error.detail[-1]) == ("vllm exited.", "ValueError: x", "…")


def test_a_failure_is_three_lines_with_the_log_folded_below(kernel, folder):
    edit_config(folder, hidden_act="<b>nonsense</b>")
    result = kernel.run(f"%llm launch '{folder}'")
    assert [line.split()[0] for line in lines_of(result.error)] == ["Workbench:", "Remedy:", "Error:"]
    folded = result.outputs[-1]["text/html"]
    assert ("<details class" in folded, "Traceback" in folded, "<b>nonsense" in folded) == (True, True, False)
    assert kernel.value("workbench.get().status, workbench.get().pid") == ("failed", None)
    assert kernel.ok("1").text == "1"


def test_a_chained_import_error_shows_its_innermost_cause(kernel, tiny_folder, tmp_path):
    (tmp_path / "torch.py").write_text(CHAINED)
    kernel.ok(f"%env PYTHONPATH={tmp_path}")
    result, report = kernel.run(f"%llm launch {tiny_folder} --device cpu"), kernel.ok("%llm doctor").stdout
    kernel.ok("del os.environ['PYTHONPATH']")
    assert lines_of(result.error)[-1].endswith("No module named 'a_native_library_that_is_gone'")
    assert re.search("transformers .*: It cannot be imported.*a_native_library_that_is_gone", report)
    assert kernel.value("__import__('psutil').Process().children()") == []


def test_a_package_that_changed_on_disk_needs_a_restart_only_in_the_kernel(kernel, tiny_folder):
    kernel.ok("import tokenizers\nreal, tokenizers.__version__ = tokenizers.__version__, '0.1.0'")
    error = kernel.run(f"%llm launch {tiny_folder} --in-kernel").error
    assert f"tokenizers 0.1.0 is imported, and {kernel.value('real')} is on disk. Restart the kernel" in error
    assert ": ready" in kernel.ok(f"%llm launch {tiny_folder}\n%llm stop --all").text


def test_plan_and_cache_in_a_cell_import_no_torch(kernel, tiny_folder, smol_gguf):
    result = kernel.ok(f"%llm plan {tiny_folder} --device cpu --into plan\n%llm cache")
    assert [result.text.count(text) for text in ("It runs on transformers", "SmolLM2-135M-Instruct ")] == [
        1,
        1,
    ]
    assert kernel.value("plan.engine, 'torch' in sys.modules") == ("transformers", False)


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
