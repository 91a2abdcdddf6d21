"""These tests hold for every Engine, wherever it runs."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from tests.support import eventually
from workbench.engines import factory
from workbench.engines.telemetry.store import Telemetry
from workbench.planning.launch_planner import LaunchPlanner
from workbench.types.events import Accepted, Delta, Failed, Finished
from workbench.types.options import Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Message

# Random bytes are seldom valid text, which a server would hold back.
LETTERS = {"temperature": 0, "logit_bias": dict.fromkeys(range(66, 92), 50)}


def request(max_tokens=None, prompt="Hello", options=None, **fields):
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True, **LETTERS | (options or {}))
    return CompletionRequest(prompt=prompt, sampling=sampling, **fields)


def events_of(stream):
    eventually(lambda: stream.ended, seconds=120)
    return stream.read(0)


def text_of(stream):
    return "".join(event.text for event in events_of(stream) if isinstance(event, Delta))


def is_ours(engine):
    return "steps" in engine.loaded.result().capabilities


def started(stream):
    stream.read(1)
    return stream


def plan_of(source, options):
    """Return a plan whose batch and queue are as small as the contract's tests expect."""
    return replace(LaunchPlanner(str(source), options).choose()[0], max_batch=2, max_queue=3)


class EngineContract:
    """A subclass gives the fixture `plan`, by `plan_of`. All tests but one share the plan's engine."""

    @pytest.fixture(scope="class")
    @classmethod
    def telemetry(cls, plan):
        return Telemetry()

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, plan, telemetry):
        engine = factory.start(plan, telemetry)
        engine.loaded.result()
        yield engine
        engine.close()

    def test_events_come_in_order_and_add_up(self, engine):
        first, *deltas, last = events_of(engine.submit(request(6)))
        assert first == Accepted(5 if is_ours(engine) else None)
        assert all(isinstance(delta, Delta) for delta in deltas)
        assert sum(len(delta.text) for delta in deltas) == 6
        assert sum(len(delta.tokens) for delta in deltas) in ([6] if is_ours(engine) else [6, 0])
        assert isinstance(last, Finished)
        assert (last.reason, last.usage.prompt_tokens, last.usage.completion_tokens) == ("length", 5, 6)

    def test_a_stop_string_ends_the_reply_before_it(self, engine):
        text = text_of(engine.submit(request(12)))
        stopped = engine.submit(request(12, options={"stop": text[5:8]}))
        assert (text_of(stopped), events_of(stopped)[-1].reason) == (text[: text.index(text[5:8])], "stop")

    def test_a_seed_repeats_a_reply_alone_and_in_company(self, engine):
        def draw(seed):
            return engine.submit(request(20, options={"temperature": 2, "seed": seed}))

        alone = text_of(draw(7))
        other, again = map(text_of, [draw(8), draw(7)])
        assert alone == again != other

    @pytest.mark.parametrize("is_chat", [False, True])
    def test_logprobs_come_with_their_alternatives(self, engine, is_chat):
        asked = request(3, options={"logprobs": 2})
        if is_chat:
            asked = ChatRequest(messages=[Message("user", "Hi")], sampling=asked.sampling)
        tokens = [
            t for event in events_of(engine.submit(asked)) if isinstance(event, Delta) for t in event.tokens
        ]
        assert [len(token.alternatives) for token in tokens] == [2, 2, 2]
        assert all(t.logprob <= t.alternatives[0].logprob >= t.alternatives[1].logprob for t in tokens)

    def test_a_reply_may_take_the_rest_of_the_context_and_a_longer_prompt_is_refused(self, engine):
        context = engine.loaded.result().context
        for max_tokens in (None, 50, 10 * context):
            last = events_of(engine.submit(request(max_tokens, "a" * (context - 30))))[-1]
            assert (last.reason, last.usage.completion_tokens) == ("length", 30)
        for max_tokens, extra in ((None, 0), (5, 0), (None, 1)):
            [event] = events_of(engine.submit(request(max_tokens, "a" * (context + extra))))
            assert event.failure.kind == "ContextLengthError"

    def test_an_event_loop_reads_the_same_events(self, engine):
        async def read(stream):
            events = []
            while more := await stream.read_async(len(events)):
                events += more
            return events

        stream = engine.submit(
            ChatRequest(messages=[Message("user", "Hi")], sampling=Sampling(max_tokens=30))
        )
        assert asyncio.run(read(stream)) == events_of(stream)

    def test_a_refusal_comes_before_any_text(self, engine):
        *before, event = events_of(engine.submit(request(prompt=[10**6])))
        assert before == [] or (before == [Accepted(None)] and not is_ours(engine))  # vLLM checks ids late
        assert (event.failure.kind, event.failure.option) == (
            "InputError",
            "prompt" if is_ours(engine) else None,
        )

    def test_telemetry_tells_what_happened(self, engine, telemetry):
        asked = request(5, "Greet", origin="http")
        text = text_of(engine.submit(asked))
        report = telemetry.snapshot(last=5)
        record = report.requests[-1]
        assert (record.request_id, record.origin, record.finish_reason) == (asked.id, "http", "length")
        assert record.submitted <= record.first_token <= record.finished
        assert telemetry.traces()[asked.id].text == text
        if not is_ours(engine):
            assert (record.admitted, report.steps) == (None, [])
            assert eventually(
                lambda: [reading for reading in telemetry.snapshot().gauges if reading.generated_tokens]
            )
            return
        assert record.submitted <= record.admitted <= record.first_token
        assert [(step.prefill_tokens, step.decode_tokens) for step in report.steps] == [(5, 0)] + [(0, 1)] * 4
        assert {step.engine_id for step in report.steps} == {record.engine_id}

    def test_the_queue_is_bounded_and_cancelling_frees_everything(self, engine, telemetry):
        streams = [engine.submit(request()) for _ in range(6)]
        assert events_of(streams.pop())[0].failure.kind == "QueueFullError"
        eventually(lambda: sum(len(stream.read(1, timeout=0)) > 0 for stream in streams) == 2)
        for stream in streams[::-1]:
            stream.cancel()
        endings = [events_of(stream)[-1] for stream in streams]
        assert {ending.reason for ending in endings} == {"cancelled"}
        if is_ours(engine):
            assert [ending.usage.completion_tokens > 0 for ending in endings] == [
                True,
                True,
                False,
                False,
                False,
            ]
            assert {block.state for block in telemetry.snapshot().blocks.values()} <= {"idle"}
        else:
            now = time.time()
            assert eventually(
                lambda: (last := telemetry.snapshot().gauges[-1]).time > now and last.running == 0
            )

    def test_a_request_cancelled_at_once_ends(self, engine):
        stream = engine.submit(request(prompt="long " * 1000))
        stream.cancel()
        assert events_of(stream)[-1].reason == "cancelled"

    def test_priority_goes_ahead_of_running_requests_or_is_refused(self, engine):
        if "priority" in engine.loaded.result().unsupported:
            assert events_of(engine.submit(request(3, priority=1)))[0].failure.option == "priority"
            return
        background = [started(engine.submit(request())) for _ in range(2)]
        assert events_of(engine.submit(request(3, priority=1)))[-1].reason == "length"
        assert not any(stream.ended for stream in background)
        for stream in background:
            stream.cancel()
            events_of(stream)

    def test_a_request_can_bypass_prefix_reuse(self, engine):
        requests = [request(1, "same " * 28, reuse_prefix=reuse) for reuse in (False, True, False, True)]
        cached = [events_of(engine.submit(r))[-1].usage.cached_tokens for r in requests]
        if is_ours(engine):
            assert cached == [0, 0, 0, 128]
        else:  # a server may still keep what a bypassing request computed
            assert (cached[0], cached[2], cached[3] >= 128) == (0, 0, True)

    def test_closing_fails_open_and_later_requests(self, plan):
        telemetry = Telemetry()
        engine = factory.start(plan, telemetry)
        engine.loaded.result()
        stream = started(engine.submit(request()))
        assert engine.failure is None
        engine.close()
        engine.close()
        assert events_of(stream)[-1] == events_of(engine.submit(request()))[0] == Failed(engine.failure)
        assert ([r.phase for r in telemetry.snapshot().requests], telemetry.snapshot().blocks) == (
            ["done"],
            {},
        )
