"""These hooks and fixtures serve every tier. None imports an ML library before a test asks for one."""

import gc
import os
import sys
import tempfile

import httpx
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

import workbench  # noqa: E402
from tests.support import ROOT, scripted_engine, servers  # noqa: E402
from tests.support.kernel import Kernel  # noqa: E402
from workbench.server.http import keys  # noqa: E402
from workbench.widgets import panel  # noqa: E402

_TIERS = ["e2e", "models", "integration", "unit"]
_SLOW = {
    "browser",
    "browser_inside",
    "browser_mishaps",
    "browser_work",
    "examples",
    "notebooks",
    "equivalence",
    "replicas",
    "vision",
    "keep",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_collection_modifyitems(items):
    """Put slow files first: one that came last would leave the other core idle.

    Each tier stays in one piece, so that what it shares is set up once.
    """

    def rank(item):
        return _TIERS.index(item.path.parent.name), item.path.stem.removeprefix("test_") not in _SLOW

    items.sort(key=rank)


def pytest_collection_finish():
    """Freeze what is imported: each launch and each stop collects garbage, and libraries are slow to walk."""
    if "torch" in sys.modules:
        import workbench.engines.runners.transformers.loading.load  # noqa: F401

    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    """Keep the tests, and the processes that they start, away from the user's own key and profiles."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:
        patch.setenv("XDG_RUNTIME_DIR", short)  # for the sockets of kept models
        for name in (
            "XDG_CONFIG_HOME",
            "XDG_DATA_HOME",
            "MODELSCOPE_HOME",
            "MODELSCOPE_CACHE",
            "IPYTHONDIR",
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
        ):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("LANGSMITH_TRACING", "false")
        for name in [name for name in os.environ if name.startswith("WORKBENCH_")]:
            patch.delenv(name)
        for name in ("SSH_CONNECTION", "CMAKE_ARGS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def scripted_plugin(tmp_path_factory):
    """Add the engine "scripted" to this process, and to all that it starts."""
    entries = {"scripted": f"{scripted_engine.__name__}:SPEC"}
    folder = servers.write_package(tmp_path_factory.mktemp("plugin"), "scripted_engine", entries)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}", prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """Act as if a package were installed that adds the engines of tests.support.servers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(servers.write_package(tmp_path_factory.mktemp("plugins")))
        yield


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    """This is a model for the scripted engine. It is called "tiny"."""
    return scripted_engine.save(tmp_path_factory.mktemp("scripted") / "tiny")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """This is a two-layer random Llama with a byte-level tokenizer and a chat template."""
    from tests.support import tiny

    return tiny.save("llama", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """This is the tiny Llama with a vision encoder that cuts an image into tiles."""
    from tests.support import tiny_vision

    return tiny_vision.save("idefics3", tmp_path_factory.mktemp("models") / "vision")


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder):
    from tests.support import gguf_files

    return gguf_files.convert(tiny_folder, tiny_folder.with_name("tiny.gguf"))


@pytest.fixture
def launch():
    """This is `workbench.launch`, in this process and on the CPU by default. Its models stop afterwards."""
    before = workbench.models()
    yield lambda given, **options: workbench.launch(given, **{"in_kernel": True, "device": "cpu"} | options)
    for model in workbench.models():
        if model not in before:
            model.stop()


@pytest.fixture
def launch_server(launch, plugins):
    """This is `launch` for an engine that is a server, which takes neither `in_kernel` nor a device."""
    return lambda source, engine, **options: launch(
        source, engine=engine, in_kernel=None, device=None, **options
    )


@pytest.fixture(scope="module")
def bare_kernel():
    """The tests of one file share this kernel, which has the extension loaded and no model."""
    with Kernel() as kernel:
        kernel.ok("%load_ext workbench\nimport os, sys, workbench")
        yield kernel


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "key_file", lambda: tmp_path / "settings" / "api-key.json")
    yield workbench.serve(port=0)
    workbench.serve().stop()


@pytest.fixture
def client(endpoint):
    with endpoint.client().with_options(max_retries=0) as client:
        yield client


@pytest.fixture
def http(endpoint):
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    with httpx.Client(base_url=endpoint.url.removesuffix("/v1"), headers=headers, trust_env=False) as http:
        yield http


@pytest.fixture
def panels(monkeypatch):
    """Let panels open with no page, so that a test can read their state. Append each, to have it closed."""
    monkeypatch.setattr(panel, "in_notebook", lambda: True)
    yield (opened := [])
    for each in opened:
        each.close()
