"""Saving a service as a config, and bringing it up from one."""

import shutil
import signal
import subprocess
import sys
import tomllib

import openai
import psutil
import pytest
from msgspec.structs import replace

import workbench
from tests.support import ROOT, is_gone, scripted_engine, servers
from workbench.planning.machine import hardware


def test_a_saved_service_comes_up_again_from_a_moved_folder(launch, endpoint, tmp_path):
    folder = tmp_path / "service"
    for seed in (1, 2):
        launch(scripted_engine.save(folder / f"m{seed}", seed=seed), name=f'the "{seed}é"', context=64 * seed)
    before = {
        model.name: (model.info.options, model.ask("Hi", temperature=0).text) for model in workbench.models()
    }
    workbench.serve(log=folder / "log", cors="http://localhost:3000").save(folder / "serve.toml")
    assert endpoint.api_key not in (folder / "serve.toml").read_text()
    for running in (*workbench.models(), workbench.serve()):
        running.stop()
    moved = folder.rename(tmp_path / "moved")
    settings = workbench.serve(config=moved / "serve.toml", port=0)._settings
    assert (settings.log, settings.origins) == (moved / "log", ("http://localhost:3000",))
    models = workbench.models()
    assert {
        model.name: (model.info.options, model.ask("Hi", temperature=0).text) for model in models
    } == before
    workbench.serve(config=moved / "serve.toml")
    assert workbench.models() == models


def test_an_attached_model_is_saved_without_its_key(launch, endpoint, tmp_path, monkeypatch):
    with servers.scripted() as server:
        workbench.attach(server.url, name="far", api_key="opensesame")
        endpoint.save(path := tmp_path / "serve.toml")
        workbench.get("far").stop()
        assert "opensesame" not in path.read_text()
        with pytest.raises(ValueError, match="model 1: api_key_from names a variable that is not set"):
            workbench.serve(config=path)
        monkeypatch.setenv(tomllib.loads(path.read_text())["models"][0]["api_key_from"], "opensesame")
        workbench.serve(config=path)
        assert workbench.get("far").ask("Hi").text


MODEL = '[[models]]\nsource = "./tiny"\nengine = "scripted"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"prot = 1\n{MODEL}", "no option prot. Did you mean port"),
        (f"{MODEL}{MODEL}max_bach = 1", "model 2: There is no option max_bach. Did you mean max_batch"),
        (f"{MODEL}context = 'long'", "model 1: context must be"),
        (f"version = 2\n{MODEL}", "version 2"),
        (f"api_key = 'opensesame'\n{MODEL}", "can only be false"),
        ("port = 1", "lists no models"),
        ("[[models]]\nname = 'a'", "no source"),
        ("port = ", "is not TOML"),
        (MODEL + MODEL, "Two models are called tiny"),
        (MODEL + MODEL.replace("tiny", "none"), "none"),
    ],
)
def test_a_mistake_is_named_before_any_launch(launch, endpoint, scripted_folder, tmp_path, text, message):
    shutil.copytree(scripted_folder, tmp_path / "tiny")
    (tmp_path / "serve.toml").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    before = workbench.models()
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.serve(config=tmp_path / "serve.toml")
    assert workbench.models() == before


def test_models_that_fit_only_apart_are_refused_together(
    launch, endpoint, scripted_folder, tmp_path, monkeypatch
):
    needed = workbench.plan(scripted_folder, engine="scripted", kv_tokens=99_000).engines.memory_bytes[
        "scripted"
    ]

    def detect(*arguments, real=hardware.detect, **options):
        machine = real(*arguments, **options)
        return replace(machine, cpu=replace(machine.cpu, free_bytes=int(1.5 * needed)))

    monkeypatch.setattr(hardware, "detect", detect)
    shutil.copytree(scripted_folder, tmp_path / "tiny")
    (tmp_path / "serve.toml").write_text(
        "".join(f"{MODEL}name = '{name}'\nkv_tokens = 99_000\n" for name in "ab")
    )
    with pytest.raises(workbench.WorkbenchError, match="b, beside a: "):
        workbench.serve(config=tmp_path / "serve.toml")
    assert not {"a", "b"} & {model.name for model in workbench.models()}


def test_sigterm_lets_an_open_request_finish_and_leaves_no_process(tmp_path):
    scripted_engine.save(tmp_path / "tiny", step_s=0.05)
    config = shutil.copy(ROOT / "tests/formats/serve-1.toml", tmp_path)
    command = [sys.executable, "-m", "workbench", "serve", "--config", config, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Serving at" in line).split()[2]
            children = psutil.Process(server.pid).children(recursive=True)
            stream = openai.OpenAI(base_url=url, api_key="none").completions.create(
                model="writer", prompt="x", stream=True, extra_body={"ignore_eos": True}
            )
        finally:
            server.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert " 200 /v1/completions writer " in server.stdout.read()
    assert (server.returncode, [is_gone(child.pid) for child in children]) == (0, [True])
    assert len((tmp_path / "traffic.jsonl").read_text().splitlines()) == 1
