"""Asking a model, from Python."""

import asyncio

import numpy as np
import pytest

import workbench
from tests.support import eventually, faults, held_blocks
from workbench.engines.telemetry import store


def test_streams_by_for_and_async_for(launch, scripted_folder):
    model = launch(scripted_folder)

    async def read():
        return [piece async for piece in model.stream("Hi")]

    with faults.script("one two", delay=0.002):
        assert asyncio.run(read()) == list(model.stream("Hi")) == list("one two")


def test_a_stream_runs_unread_and_ends_when_left(launch, scripted_folder):
    model = launch(scripted_folder)
    model.stream("Hi", max_tokens=3, ignore_eos=True)
    eventually(lambda: model.requests().query("origin == 'python'").finish_reason.tolist() == ["length"])

    left = model.stream("Hi", ignore_eos=True)
    for _ in left:
        break
    with model.stream("Hi", ignore_eos=True) as closed:
        pass
    cancelled = model.stream("Hi", ignore_eos=True)
    cancelled.cancel()
    assert [stream.reply.finish_reason for stream in (left, closed, cancelled)] == ["cancelled"] * 3
    assert left.reply.text
    assert held_blocks(model) == []


def test_the_edge_of_the_context(launch, scripted_folder):
    model = launch(scripted_folder, context=128)
    for limit in (None, 500):
        reply = model.complete([5] * 120, ignore_eos=True, max_tokens=limit)
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 8)
    for length in (128, 300):
        with pytest.raises(workbench.WorkbenchError, match=f"{length} tokens.*128 tokens"):
            model.complete([5] * length)
    with pytest.raises(workbench.WorkbenchError, match="128 tokens"):
        model.stream("x" * 300)


def test_a_greedy_model_samples_when_given_a_filter(launch, scripted_folder):
    model = launch(scripted_folder)

    def variety(**options):
        return len({tuple(model.complete("Hi", seed=n, max_tokens=8, **options).token_ids) for n in range(3)})

    assert (variety(), variety(top_p=0.9)) == (1, 3)


def test_numbers_may_come_from_numpy(launch, scripted_folder):
    model = launch(scripted_folder)
    reply = model.complete(
        np.array([5, 6]), max_tokens=np.int64(2), temperature=np.float32(0), ignore_eos=True
    )
    assert reply.token_ids == model.complete([5, 6], max_tokens=2, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Hi", {"temprature": 1}, "no option temprature. Did you mean temperature"),
        ("Hi", {"temperature": -1}, "temperature must be a number from 0 to 100, not -1"),
        ("Hi", {"top_p": float("nan")}, "top_p must be"),
        ("Hi", {"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ("Hi", {"max_tokens": True}, "max_tokens must be a whole number"),
        ("Hi", {"seed": 2**70}, "seed must be"),
        ("Hi", {"stop": [""]}, "stop must be"),
        ("Hi", {"stop": "\ud800"}, "stop must be"),
        ("Hi", {"logprobs": 99}, "logprobs must be"),
        ("Hi", {"logit_bias": {10**6: 1}}, "ids run from 0 to 263"),
        ("Hi", {"system": 3}, "system must be a text"),
        ("\ud800", {}, "half a surrogate pair"),
        (None, {}, "must be a text, or a list"),
        (["Hi"], {}, r"messages\[0\] is not a message"),
        ([{"role": "usr", "content": "Hi"}], {}, "Did you mean user"),
        ([{"role": "user", "text": "Hi"}], {}, "has no content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "part of type 'input_audio'"),
    ],
)
def test_a_mistake_is_named(model, prompt, options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        model.ask(prompt, **options)


def test_history_is_bounded(launch, scripted_folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_FINISHED_REQUESTS", 3)
    monkeypatch.setattr(store, "MAX_STEPS", 5)
    model = launch(scripted_folder)
    for _ in range(6):
        model.ask("Hi", max_tokens=2, ignore_eos=True)
    assert model.requests().number.tolist() == [7, 8, 9]  # the self-test made three
    assert (len(model.steps()), len(model._deployment.telemetry.traces())) == (5, 3)
