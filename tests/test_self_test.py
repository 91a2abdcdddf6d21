"""Broken numerics are caught at launch, and later cost one request."""

import math

import pytest
import torch
from msgspec.structs import replace

import workbench
from tests.support import VLLM_PYTHON, gguf_files, servers, tiny
from tests.support.checkpoints import edit_weights
from tests.test_planner import GB, THREE_B
from workbench.engines.runners.transformers import runner
from workbench.engines.supervisor.numerics import with_remedies
from workbench.planning.sizing import sizes
from workbench.types.errors import Failure, NumericsError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Device, Hardware


def spoil(monkeypatch, when, value=torch.nan):
    """As a faulty kernel would, for the sequences that `when` picks."""
    real = runner.sample

    def sample(logits, chunks):
        for row, chunk in zip(logits, chunks, strict=True):
            if when(chunk.sequence):
                row.fill_(value)
        return real(logits, chunks)

    monkeypatch.setattr(runner, "sample", sample)


def overflow(tensors):
    """Harmless in float32, since a norm follows."""
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"].mul_(300)


def poison(tensors):
    tensors["model.norm.weight"].fill_(torch.nan)


@pytest.mark.parametrize(
    ("when", "value", "message"),
    [
        (
            lambda sequence: sequence.num_prompt_tokens < 16,
            torch.nan,
            "NaN or infinite .*transformers 5.* float32",
        ),
        (lambda sequence: sequence.num_prompt_tokens > 256, torch.inf, "NaN or infinite"),
        (lambda sequence: sequence.num_output_tokens == 3, torch.nan, "NaN or infinite"),
        (lambda _: True, 0, "with nothing .* --force"),
    ],
    ids=["short prompts", "long prompts", "while decoding", "all zero"],
)
def test_a_faulty_kernel_is_never_ready(launch, tiny_folder, monkeypatch, when, value, message):
    spoil(monkeypatch, when, value)
    with pytest.raises(NumericsError, match=message):
        launch(tiny_folder)
    assert (workbench.get("tiny").status, workbench.get("tiny").pid) == ("failed", None)


def test_an_automatic_dtype_that_overflows_is_widened_and_a_chosen_one_is_not(launch, folder, monkeypatch):
    edit_weights(folder, overflow)
    expected = launch(folder).complete("Hi", max_tokens=6).token_ids
    with pytest.raises(NumericsError, match=r"in float16\)\. Try --dtype bfloat16 or float32"):
        launch(folder, dtype="float16")

    monkeypatch.setattr(sizes, "_choose_dtype", lambda *_: "float16")  # as on a T4
    model = launch(folder)
    assert model._deployment.info.dtype == "float32"
    assert "It runs in float32, because float16 failed" in model._repr_mimebundle_()["text/plain"]
    assert model.complete("Hi", max_tokens=6).token_ids == expected
    assert launch(folder) is model


@pytest.mark.parametrize("engine", ["llama.cpp", "mlx", "llama-server", *["vllm"] * bool(VLLM_PYTHON)])
def test_every_engine_catches_weights_that_give_nan(engine, launch, plugins, tmp_path):
    servers.need(engine)
    source = tiny.save("llama", tmp_path / "nan", sizes={"head_dim": 64} if engine == "vllm" else None)
    edit_weights(source, poison)
    options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager"} if engine == "vllm" else {}
    if engine.startswith("llama"):
        source = gguf_files.convert(source, tmp_path / "nan.gguf")
    if engine in ("vllm", "llama-server"):
        options |= {"in_kernel": None, "device": None}
    with pytest.raises(NumericsError, match=f"NaN or infinite.*\\({engine}.* another version"):
        launch(source, engine=engine, **options)


def tokens(*pairs):
    chunks = [servers.chunk(text) for text, _ in pairs]
    for chunk, (text, logprob) in zip(chunks, pairs, strict=True):
        chunk["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": logprob}]}
    return [*chunks, servers.chunk(finish="length"), "[DONE]"]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (tokens(("a", -0.1), ("b", None)), "NaN or infinite"),
        (tokens(("a", math.nan)), "NaN or infinite"),
        (tokens(("a", -9999.0)), "NaN or infinite"),
        (tokens(*[("!", -1.0)] * 8), "one token over and over"),
        ([servers.chunk("Hello!!!!!!!", "length"), "[DONE]"], "one token over and over"),
        ([servers.chunk("", "length"), "[DONE]"], "with nothing"),
    ],
)
def test_a_server_that_answers_nonsense_is_not_attached(launch, events, message):
    with servers.scripted(owned_by="vllm") as server:
        server.events, server.pages = events, {"/version": '{"version": "0.9.1"}'}
        remedies = "vLLM 0.9.1.* dtype.* kernel.* version.* --disable-custom-all-reduce"
        with pytest.raises(NumericsError, match=f"{message}.*{remedies}"):
            workbench.attach(server.url)
        assert server.bodies[-1]["logprobs"] is True
        if "NaN" not in message:
            assert workbench.attach(server.url, force=True).status == "ready"


def test_a_server_that_refuses_logprobs_is_judged_by_its_text(launch):
    with servers.scripted() as server:
        server.refused = "logprobs"
        assert workbench.attach(server.url).ask("Hi").text == "Hi"


def test_remedies_name_dtype_kernel_version_and_all_reduce():
    machine = Hardware(Device("cpu", GB), 8, (Device("cuda:0", 15 * GB), Device("cuda:1", 15 * GB)))
    facts, log = (
        replace(THREE_B, quantization="awq", stored_bytes=2 * GB),
        ["INFO Using MarlinLinearKernel for AWQ"],
    )
    messages = []
    for count in (1, 2):
        plan = sizes.make_plan(
            Checkpoint("m", "m", ""), facts, machine, LaunchOptions(tensor_parallel=count), "vllm"
        )
        messages.append(
            with_remedies(Failure("NumericsError", "NaN."), replace(plan, version="0.32.0"), log).message
        )
    assert all("(vllm 0.32.0 in float16, awq weights on MarlinLinearKernel)" in text for text in messages)
    assert ["--disable-custom-all-reduce" in text for text in messages] == [False, True]
