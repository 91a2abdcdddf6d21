"""What a GPU or a hosted notebook changes above the runner."""

import pytest

import workbench
from tests.support import faults, scripted_engine
from tests.support.described_machines import MACHINES, on
from workbench.planning import choice


@pytest.fixture
def gpu_with_a_broken_vllm(monkeypatch):
    """vLLM counts as installed, and dies as it starts. The scripted engine stands in for transformers."""
    monkeypatch.setattr(choice, "TRANSFORMERS", scripted_engine.SPEC)
    with on(MACHINES["L4"], {"vllm", "scripted"}):
        yield


@pytest.mark.usefixtures("gpu_with_a_broken_vllm")
def test_auto_goes_on_to_the_next_engine_and_the_card_says_why(launch, folder):
    (folder / "tokenizer.model").touch()
    options = {"engine": "auto", "in_kernel": None, "device": None}
    assert workbench.plan(folder).engine == "vllm"
    model = launch(folder, **options)
    card = model._repr_mimebundle_()["text/plain"]
    assert "vllm was tried first. vllm exited with status 1 while starting: a package is missing" in card
    assert (model._deployment.info.engine, workbench.models()) == ("scripted", [model])
    assert launch(folder, **options) is model
    with pytest.raises(workbench.WorkbenchError, match="vllm exited"):
        launch(folder, name="asked", **options | {"engine": "vllm"})


@pytest.mark.parametrize(
    ("variables", "note"),
    [
        ({"COLAB_RELEASE_TAG": "r"}, "Only code in this Colab runtime can reach it, or"),
        ({"COLAB_RELEASE_TAG": "r", "KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, "this Kaggle runtime"),
        ({"JUPYTERHUB_USER": "u"}, "jupyter-server-proxy. That machine's other users can reach it, but"),
        ({"SSH_CONNECTION": "a"}, "only through a forwarded port"),
    ],
)
def test_the_serve_card_says_who_can_reach_a_hosted_endpoint(endpoint, monkeypatch, variables, note):
    assert endpoint._describe()["notes"] == []
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert note in endpoint._card()["text/plain"]


def test_a_panels_first_state_holds_no_key_and_goes_once_a_page_speaks(endpoint, panels, monkeypatch):
    monkeypatch.setattr("workbench.server.endpoint.in_notebook", lambda: True)
    endpoint._ipython_display_()
    panels.append(panel := endpoint._panel)
    panel._ipython_display_()
    assert (endpoint.url in str(panel.get_state()), endpoint.api_key in str(panel.get_state())) == (
        True,
        False,
    )
    panel._on_page_message({"do": "poll", "page": "p", "number": 0})
    assert endpoint.url not in str(panel.get_state())


def test_serving_attaching_and_async_tools_work_after_nest_asyncio(bare_kernel, scripted_folder):
    """That package breaks `asyncio.run` only on newer Pythons, so here the function is broken outright."""
    bare_kernel.ok(f"""import asyncio
from tests.support import faults
asyncio.run = None
model = workbench.launch({str(scripted_folder)!r}, engine="scripted", in_kernel=True)
endpoint = workbench.serve(port=0)
attached = workbench.attach(endpoint.url, api_key=endpoint.api_key, name="attached")
async def look() -> str:
    "Look around."
    return "a tree"
faults.replies({faults.call("look")!r}, "Done").start()""")
    assert "a tree" in bare_kernel.value("str(attached.ask('Hi', tools=[look], run_tools=True).messages)")
