"""The engine core overlaps its own work with an asynchronous runner's, and survives a lack of memory."""

import hashlib
import random
from unittest import mock

import pytest

from tests.support import arriving_together, eventually, faults, held_blocks
from tests.support.scripted_runner import ScriptedRunner
from workbench.api.stream import Stream
from workbench.engines.batching.generation.request_state import GenerationState
from workbench.types.errors import EngineError
from workbench.types.requests import EngineCommand

NO_MEMORY = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.fixture
def start(launch, scripted_folder):
    def start(name, *, is_asynchronous=False, **options):
        with mock.patch.object(ScriptedRunner, "is_asynchronous", is_asynchronous):
            return launch(scripted_folder, engine="scripted", name=name, **options)

    return start


def complete(model, requests):
    with arriving_together(model, len(requests)):
        streams = [
            model._deployment.complete(prompt, options, origin="python") for prompt, options in requests
        ]
    return [Stream(stream).reply for stream in streams]


def random_request(rng):
    endings = [
        {},
        {"stop": rng.sample("abcdefgh", 2)},
        {"stop_token_ids": [rng.randrange(100, 120)]},
        {"regex": "[a-k]{9}"},
    ]
    options = {
        "max_tokens": rng.randint(1, 70),
        "temperature": 1,
        "seed": rng.randrange(99),
        "logprobs": True,
    }
    return "x" * rng.randint(1, 40), options | rng.choice(endings)


@pytest.mark.parametrize("kv_tokens", [4096, 128], ids=["roomy", "preempting"])
def test_overlapping_changes_no_reply_and_no_record(start, kv_tokens):
    models = [start(str(flag), is_asynchronous=flag, kv_tokens=kv_tokens) for flag in (False, True)]
    for seed in range(12):
        rng = random.Random(seed)
        requests, seen = [random_request(rng) for _ in range(6)], []
        for model in models:
            replies = complete(model, requests)
            assert model.requests().phase.eq("done").all()
            seen.append([(r.text, r.token_ids, r.finish_reason, r.usage.completion_tokens) for r in replies])
        assert seen[0] == seen[1]
    for model in models:
        eventually(lambda model=model: held_blocks(model) == [])
    assert len({model.steps().generated_tokens.sum() for model in models}) == 1


def test_a_token_is_detokenized_while_the_next_step_runs(start):
    model, order, take = start("m", is_asynchronous=True), [], GenerationState._take_token

    def start_step(runner, chunks):
        order.append("start")
        return lambda: order.append("wait") or runner.run(chunks)

    def take_token(*arguments):
        order.append("text")
        return take(*arguments)

    with (
        mock.patch.object(ScriptedRunner, "start", start_step),
        mock.patch.object(GenerationState, "_take_token", take_token),
    ):
        model.complete("Hi", max_tokens=4)
    assert " ".join(order) == "text start wait start text wait start text wait text"


def test_a_paused_engine_has_published_its_last_token(start):
    model = start("m", is_asynchronous=True)
    model._deployment.send_command(EngineCommand.PAUSE)
    stream = model._deployment.complete("Hi", {"max_tokens": 20}, origin="python")
    eventually(lambda: model.requests().phase.eq("queued").any())
    for count in (1, 2, 3):
        model._deployment.send_command(EngineCommand.STEP)
        eventually(lambda count=count: sum(hasattr(event, "tokens") for event in stream.read(0)) == count)
    stream.cancel()
    assert stream.wait()[-1].usage.completion_tokens == 3


def test_after_a_lack_of_memory_steps_are_smaller_and_requests_are_batched_again(start):
    model, failures = start("m"), []
    requests = [(f"{number} " * 20, {"max_tokens": 300, "ignore_eos": True}) for number in range(8)]
    expected = [reply.token_ids for reply in complete(start("other"), requests)]

    def is_too_large(chunks):
        if len(failures) < 3:
            failures.append(sum(chunk.num_tokens for chunk in chunks))
            return True
        return False

    with faults.raising(NO_MEMORY, is_too_large):
        assert [reply.token_ids for reply in complete(model, requests)] == expected
    assert failures == [256, 128, 64]
    assert (model.steps().num_requests == 8).sum() > 250
    assert "Memory ran out, so the next steps are smaller." in model.logs()


def test_a_long_prompt_goes_on_in_chunks_that_fit(start):
    model = start("m")
    with faults.raising(NO_MEMORY, lambda chunks: chunks[0].num_tokens > 40):
        assert model.complete("x" * 400, max_tokens=3).usage.completion_tokens == 3


def test_a_request_that_no_step_has_room_for_fails_alone(start):
    model = start("m")
    with faults.raising(NO_MEMORY, lambda chunks: any(chunk.end > 100 for chunk in chunks)):
        with arriving_together(model, 2):
            long, short = (
                model._deployment.complete(p, {"max_tokens": 9}, origin="python") for p in ("x" * 200, "y")
            )
        with pytest.raises(EngineError, match="memory"):
            list(Stream(long))
        assert Stream(short).reply.usage.completion_tokens == 9
    assert held_blocks(model) == []


def test_a_waiting_prompt_is_hashed_once(start):
    model = start("m", kv_tokens=256)
    with mock.patch.object(hashlib, "sha256", wraps=hashlib.sha256) as sha256:
        complete(model, [("x" * 160 + letter * 50, {"max_tokens": 30}) for letter in "ab"])
    assert sha256.call_count <= 2 * 256 // 16
