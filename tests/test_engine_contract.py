"""What every Engine promises, wherever it runs."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.support import eventually
from workbench.engines import registry
from workbench.engines.telemetry import Telemetry
from workbench.planning import hardware, source
from workbench.planning.facts import read_facts
from workbench.planning.planner import make_plan
from workbench.types.events import Accepted, Delta, Failed, Finished, Usage
from workbench.types.options import LaunchOptions, Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Message


@pytest.fixture(scope="module", params=[True, False], ids=["in kernel", "worker"])
def plan(request, tiny_folder):
    options = LaunchOptions(in_kernel=request.param, max_batch=2)
    checkpoint = source.fetch(str(tiny_folder), print)
    return replace(
        make_plan(checkpoint, read_facts(tiny_folder), hardware.detect(cpu_only=True), options), max_queue=3
    )


@pytest.fixture(scope="module")
def telemetry(plan):
    return Telemetry()


@pytest.fixture(scope="module")
def engine(plan, telemetry):
    engine = registry.start(plan, telemetry)
    engine.loaded.result()
    yield engine
    engine.close()


def request(max_tokens=None, prompt="Hello", **fields):
    return CompletionRequest(
        prompt=prompt, sampling=Sampling(max_tokens=max_tokens, ignore_eos=True), **fields
    )


def events_of(stream):
    eventually(lambda: stream.ended)
    return stream.read(0)


def started(stream):
    stream.read(1)
    return stream


def test_events_come_in_order_and_add_up(engine):
    first, *deltas, last = events_of(engine.submit(request(6)))
    assert first == Accepted(5)
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert sum(len(delta.tokens) for delta in deltas) == 6
    assert last == Finished("length", Usage(5, 6, 0))


def test_an_event_loop_reads_the_same_events(engine):
    async def read(stream):
        events = []
        while more := await stream.read_async(len(events)):
            events += more
        return events

    stream = engine.submit(ChatRequest(messages=[Message("user", "Hi")], sampling=Sampling(max_tokens=30)))
    assert asyncio.run(read(stream)) == events_of(stream)


def test_a_refusal_is_the_only_event(engine):
    [event] = events_of(engine.submit(request(prompt=[10**6])))
    assert (event.failure.kind, event.failure.option) == ("InputError", "prompt")


def test_telemetry_tells_what_happened(engine, telemetry):
    asked = request(5, origin="http")
    text = "".join(event.text for event in events_of(engine.submit(asked)) if isinstance(event, Delta))
    report = telemetry.snapshot(last=5)
    record = report.requests[-1]
    assert (record.request_id, record.origin, record.finish_reason) == (asked.id, "http", "length")
    assert record.submitted <= record.admitted <= record.first_token <= record.finished
    assert report.texts[asked.id] == text
    assert [(step.prefill_tokens, step.decode_tokens) for step in report.steps] == [(5, 0)] + [(0, 1)] * 4
    assert {step.engine_id for step in report.steps} == {record.engine_id}


def test_the_queue_is_bounded_and_cancelling_frees_everything(engine, telemetry):
    streams = [engine.submit(request()) for _ in range(6)]
    assert events_of(streams.pop())[0].failure.kind == "QueueFullError"
    started(streams[1])
    for stream in streams[::-1]:
        stream.cancel()
    endings = [events_of(stream)[-1] for stream in streams]
    assert {ending.reason for ending in endings} == {"cancelled"}
    assert [ending.usage.completion_tokens > 0 for ending in endings] == [True, True, False, False, False]
    assert {block.state for block in telemetry.snapshot().blocks.values()} <= {"idle"}


def test_a_request_cancelled_at_once_ends(engine):
    stream = engine.submit(request(prompt="long " * 1000))
    stream.cancel()
    assert events_of(stream)[-1].reason == "cancelled"


def test_priority_goes_ahead_of_running_requests(engine):
    background = [started(engine.submit(request())) for _ in range(2)]
    assert events_of(engine.submit(request(3, priority=1)))[-1].reason == "length"
    assert not any(stream.ended for stream in background)
    for stream in background:
        stream.cancel()
        events_of(stream)


def test_a_request_can_bypass_prefix_reuse(engine):
    requests = [request(1, "same " * 20, reuse_prefix=reuse) for reuse in (False, True, False, True)]
    assert [events_of(engine.submit(r))[-1].usage.cached_tokens for r in requests] == [0, 0, 0, 96]


def test_closing_fails_open_and_later_requests(plan):
    telemetry = Telemetry()
    engine = registry.start(plan, telemetry)
    engine.loaded.result()
    stream = started(engine.submit(request()))
    assert engine.failure is None
    engine.close()
    engine.close()
    assert events_of(stream)[-1] == events_of(engine.submit(request()))[0] == Failed(engine.failure)
    assert ([r.phase for r in telemetry.snapshot().requests], telemetry.snapshot().blocks) == (["done"], {})
