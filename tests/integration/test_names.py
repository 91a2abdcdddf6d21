"""A name means one model, and a request without one goes where the user would expect."""

from types import SimpleNamespace
from unittest import mock

import pytest

import workbench
from tests.support import scripted_engine, servers
from workbench import WorkbenchError
from workbench.api import running
from workbench.kernel_ext.magic import LlmMagic


@pytest.fixture(autouse=True)
def no_former_names(launch, monkeypatch):
    monkeypatch.setattr(running, "_models", {})
    monkeypatch.setattr(running, "_launch_order", {})
    yield
    for model in workbench.models():
        model.stop()


@pytest.fixture
def cloud():
    with servers.scripted() as server:
        yield workbench.attach(server.url, name="cloud")


def card(model):
    return model._repr_mimebundle_()["text/plain"]


def test_a_former_name_is_no_prefix(launch, scripted_folder):
    base, tuned = (launch(scripted_folder, name=name) for name in ("Base", "base+tuned"))
    base.stop()
    with pytest.raises(WorkbenchError, match="base is not running"):
        workbench.get("base")
    assert workbench.get("base+") is tuned


def test_another_source_gets_a_name_of_its_own_and_keeps_it(launch, tmp_path):
    paths = ("a/out/checkpoint-3", "b/out/checkpoint-3", "c/out/checkpoint-3")
    folders = [scripted_engine.save(tmp_path / path) for path in paths]
    models = list(map(launch, folders))
    assert [model.name for model in models] == ["checkpoint-3", "out-checkpoint-3", "c-out-checkpoint-3"]
    models[0].stop()
    assert launch(folders[1]) is models[1]

    replacement = launch(folders[0], name="out-checkpoint-3")
    assert models[1].status == "stopped"
    assert f"It replaces {folders[1]}" in card(replacement)
    assert "replaces" not in card(launch(folders[0], name="out-checkpoint-3", max_batch=2))


def test_two_servers_models_of_one_name_are_two_models():
    with servers.scripted() as one, servers.scripted() as other:
        first, second = workbench.attach(one.url), workbench.attach(other.url)
        assert (first.status, second.name) == ("ready", f"scripted@127.0.0.1:{other.server_port}")
        assert workbench.attach(other.url) is second


def test_a_table_goes_to_the_base_model_and_a_chat_to_no_server_in_its_place(cloud, launch, tmp_path):
    base = launch(scripted_engine.save(tmp_path / "base", template=None))
    assert running.find_model(None, "generate") is base
    with pytest.raises(WorkbenchError, match=r"base, cannot take this request.*--model cloud"):
        running.find(None, "chat")
    base.stop()
    with pytest.raises(WorkbenchError, match="base, is stopped"):
        running.find(None, "generate")
    assert running.find_model("cloud", "chat") is cloud
    assert running.find_model(None) is cloud


@pytest.mark.parametrize("exists", [True, False])
def test_after_a_failed_launch_nothing_goes_to_a_server(cloud, launch, tmp_path, exists):
    if exists:
        scripted_engine.save(tmp_path / "m", load_error="broken")
    with pytest.raises(WorkbenchError):
        launch(tmp_path / "m")
    with pytest.raises(WorkbenchError, match="has failed"):
        running.find_model(None, "generate").map(["private"], "{item}")
    assert workbench.attach(cloud._deployment.plan.remote.address.url, name="cloud") is cloud
    assert running.find_model(None, "generate") is cloud


def test_a_launch_line_that_cannot_be_read_counts_as_a_failed_launch(cloud):
    shell = SimpleNamespace(user_ns={}, user_ns_hidden={}, display_formatter=mock.Mock())
    with pytest.raises(WorkbenchError, match="contxt"):
        LlmMagic(shell).llm("launch local --contxt 5")
    with pytest.raises(WorkbenchError, match="To send it there, name it"):
        running.find(None, "generate")


def test_a_latest_model_that_has_failed_is_not_passed_over(launch, scripted_folder):
    launch(scripted_folder)
    with servers.scripted() as server:
        latest = workbench.attach(server.url)
    with pytest.raises(WorkbenchError, match="does not answer"):
        latest.ask("Hi")
    assert (latest.status, running.find_model(None, "chat")) == ("failed", latest)
