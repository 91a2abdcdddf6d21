import gc
import os
import shutil
import tempfile

import httpx
import pytest
from hypothesis import settings

import workbench
from tests.support import SMOL, checkpoints, gguf_files, servers, tiny, tiny_vision
from workbench.server.http import keys
from workbench.widgets import panel

pytest_plugins = ["tests.support.browser"]

_SLOW = {
    "browser",
    "browser_inside",
    "checkpoint",
    "equivalence",
    "examples",
    "notebooks",
    "replicas",
    "vision",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_collection_modifyitems(items):
    """A slow file that came last would leave the other core idle."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _SLOW)


def pytest_collection_finish():
    """Each launch and each stop collects garbage, and a walk through the libraries is slow."""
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
    """Keeps the tests, and the processes that they start, away from the user's own key and profiles."""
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
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A two-layer random Llama with a byte-level tokenizer and a chat template."""
    return tiny.save("llama", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """The same, with a vision encoder that cuts an image into tiles."""
    return tiny_vision.save("idefics3", tmp_path_factory.mktemp("models") / "seeing")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny_folder, tmp_path / "my modèl")


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder):
    return gguf_files.convert(tiny_folder, tiny_folder.with_name("tiny.gguf"))


@pytest.fixture(scope="session")
def smol_gguf(tmp_path_factory):
    folder = checkpoints.fetch(SMOL).path
    return gguf_files.convert(folder, tmp_path_factory.mktemp("gguf") / "smol-F16.gguf", "F16", "smollm")


@pytest.fixture(scope="session")
def plugins(tmp_path_factory):
    """As if a package were installed that adds the engines of tests.support.servers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(servers.write_package(tmp_path_factory.mktemp("plugins")))
        yield


@pytest.fixture(scope="session")
def smol():
    model = workbench.launch(SMOL, device="cpu")
    yield model
    model.stop()


@pytest.fixture
def launch():
    """`workbench.launch`, in this process and on the CPU unless told otherwise, and stopped afterwards."""
    before = workbench.models()
    yield lambda given, **options: workbench.launch(given, **{"in_kernel": True, "device": "cpu"} | options)
    for model in workbench.models():
        if model not in before and model.name != SMOL.split("/")[1]:
            model.stop()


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
    """Panels with no page, whose state a test reads. Append each, to have it closed."""
    monkeypatch.setattr(panel, "in_notebook", lambda: True)
    yield (opened := [])
    for each in opened:
        each.close()
