"""The concurrency sweep. Its speeds are not asserted, only what it does and what it counts."""

import json
import time
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest

import workbench
from tests.support import faults, servers
from tests.support.fake_engine import DEATH
from workbench.api.commands.launch import LaunchRequest
from workbench.benchmarking.figures import figures_of
from workbench.benchmarking.load import Run, Timing, arrivals
from workbench.types.errors import EngineError, TooLargeError


def test_it_keeps_each_number_of_requests_open_and_draws_them(launch, scripted_folder):
    model = launch(scripted_folder)
    with faults.script("x" * 30, delay=0.005):
        result = workbench.bench("tiny", concurrency=[1, 3], prompt_words=4, max_tokens=20)
    frame, requests = result.frame, model.requests().query("origin == 'bench'")
    assert (frame.index.tolist(), len(requests), model.steps().num_requests.max()) == ([1, 3], 9, 3)
    assert (frame.tokens_per_s / frame.requests_per_s).tolist() == pytest.approx([20, 20])
    assert (frame.first_token_s < frame.latency_s).all()
    assert list(result.figure.data[0].y) == frame.tokens_per_s.tolist()


def test_a_server_that_counts_no_tokens_gets_blanks(launch):
    with servers.scripted() as server:
        result = workbench.bench(workbench.attach(server.url), concurrency=2)
    assert (result.frame.tokens_per_s.isna().all(), result.frame.requests_per_s[2] > 0) == (True, True)
    assert result.figure.layout.yaxis.title.text.startswith("Requests")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": [0]}, "from 1 to 512"),
        ({"prompt_words": 99}, "context of 128"),
        ({"tokens": 1}, "max_tokens"),
        ({"concurrency": 1, "rate": 1}, "two kinds of load"),
        ({"target": {"first_token_p95": 1}}, "Did you mean first_token_p95_s"),
        ({"target": {"latency_s": "1"}}, "a number above 0"),
        ({"vary": {"max_bach": [1]}}, "Did you mean max_batch"),
        ({"vary": {"max_batch": [1, 0]}}, "max_batch must be"),
        ({"requests": [{"input": "Hi"}]}, "No call suits tiny"),
    ],
)
def test_a_mistake_is_named(launch, scripted_folder, options, message):
    launch(scripted_folder, context=128)
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.bench("tiny", **options)


def bodies(count, **fields):
    return [
        {"messages": [{"role": "user", "content": "x" * 64 + str(at)}], "max_tokens": 3} | fields
        for at in range(count)
    ]


def benched(model):
    """Return the records of the measured requests, without the one that warms the model up."""
    return model.requests().query("origin == 'bench'").iloc[1:]


def test_each_run_starts_cold_and_shares_prefixes_within_itself(model):
    model.ask("x" * 64, max_tokens=1)
    frame = workbench.bench(model, requests=bodies(3), concurrency=[1, 1]).frame
    assert (benched(model).cached_tokens > 0).tolist() == [False, True, True] * 2
    assert (frame.model.tolist(), frame.errors.tolist(), frame.few_requests.all()) == (
        ["tiny"] * 2,
        [0, 0],
        True,
    )


def test_a_log_of_every_protocol_is_sent_without_what_was_refused(model, endpoint, http, tmp_path):
    workbench.serve(log=(log := tmp_path / "traffic.jsonl"))
    [chat], limit = bodies(1, model="tiny"), {"model": "tiny", "max_output_tokens": 3}
    first = http.post("/v1/responses", json=limit | {"input": "Hi"}).json()
    http.post("/v1/responses", json=limit | {"input": "More", "previous_response_id": first["id"]})
    http.post("/v1/completions", json={"model": "tiny", "prompt": "Hi", "max_tokens": 3})
    for route, change in (
        ("/v1/messages", {}),
        ("/chat/completions", {"n": 2}),
        ("/tokenize", {}),
        ("/chat/completions", {"top_p": 7}),
    ):
        http.post(route, json=chat | change)
    sent = model.requests(texts=True).query("origin == 'http'").prompt.tolist()
    for source in (log, workbench.serve().requests()):
        result = workbench.bench(requests=source, concurrency=1)
        assert model.requests(texts=True).prompt.tail(6).tolist() == sent
        assert result.notes == [
            "Of the calls, these are left out: 1 that only count tokens, 1 that the endpoint refused."
        ]


def test_a_file_as_windows_saves_it_gives_the_same_calls(model, tmp_path):
    batch = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": each}
        for each in bodies(2)
    ]
    lines = [*map(json.dumps, [*batch, {"prompt": "é\u2028", "max_tokens": 1}]), "", ""]
    (path := tmp_path / "batch.jsonl").write_text(
        "\r\n".join(lines).replace("\\u2028", "\u2028"), "utf-8-sig"
    )
    assert workbench.bench(model, requests=path, concurrency=2).frame.requests[2] == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "Line 3 of calls.jsonl is not JSON"),
        (b"[1]", "Line 3 of calls.jsonl is a list"),
        (b'{"text": "Hi"}', "Line 3 of calls.jsonl has no messages"),
        (b'{"messages": 1}', "Line 3 of calls.jsonl: messages"),
        (b'{"prompt": "Hi", "top_p": 7}', "Line 3 of calls.jsonl: top_p must be"),
        (b'{"url": "/v1/complete", "body": {}}', "Line 3 .* Did you mean /v1/completions"),
        (b'{"version": 2, "body": {}}', "Line 3 of calls.jsonl has version 2"),
        (b"\xff\xfe", "not text in UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_any_work(model, tmp_path, line, message):
    (path := tmp_path / "calls.jsonl").write_bytes(b'{"prompt": "Hi"}\n\n' + line + b"\n")
    with pytest.raises(ValueError, match=message):
        workbench.bench(model, requests=path)
    assert "bench" not in set(model.requests().origin)


def test_arrivals_are_a_seeded_poisson_process():
    gaps = np.diff(times := list(islice(arrivals(4, 0), 5000)))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.05)
    assert times[:9] == list(islice(arrivals(4, 0), 9)) != list(islice(arrivals(4, 1), 9))


def test_a_latency_counts_from_when_its_request_was_due(model, monkeypatch):
    def submit_late(request, submit=model._deployment.submit):
        time.sleep(0.03)
        return submit(request)

    monkeypatch.setattr(model._deployment, "submit", submit_late)
    frame = workbench.bench(model, requests=bodies(9), rate=10_000).frame
    assert (frame.index.name, frame.first_token_s.iloc[0] > 0.14) == ("rate", True)


def timings(num_fast, num_slow=0, num_failed=0):
    waits = [0.1] * num_fast + [9] * num_slow
    return [Timing(0, 1, wait, wait) for wait in waits] + [Timing(0, 1, None, 0.1, DEATH)] * num_failed


@pytest.mark.parametrize(
    ("run", "meets"),
    [
        (timings(98, 2), True),
        (timings(98, 0, 2), True),
        (timings(94, 3, 3), False),
        (timings(0, 0, 5), False),
    ],
)
def test_an_error_counts_as_a_miss(run, meets):
    assert figures_of(run, {"first_token_p95_s": 1}, generates=True)["meets_target"] is meets


def test_the_highest_load_that_meets_the_target_is_named_and_plotted(model):
    with faults.raising(EngineError("Crowded."), when=lambda _: len(model._deployment.telemetry._open) > 2):
        result = workbench.bench(requests=bodies(8), concurrency=[2, 1, 8], target={"latency_p95_s": 60})
    assert (result.frame.meets_target.tolist(), result.best.name) == ([True, True, False], 2)
    assert (result.figure.layout.shapes[0].x0, result.figure.data[0].text[0]) == (60, "2 at once*")
    for words in ("is 2 at once, on tiny", "failed: Crowded.", "fewer than 20"):
        assert words in repr(result)
    assert workbench.bench(requests=bodies(1), concurrency=1, target={"tokens_per_s": 1e9}).best is None


def test_a_server_whose_cache_cannot_be_cleared_is_named(model):
    with servers.scripted() as server:
        attached = workbench.attach(server.url, name="other")
        result = workbench.bench([model, attached], requests=bodies(2), concurrency=2)
    assert result.frame.model.tolist() == ["tiny", "other"]
    assert [note[:45] for note in result.notes] == ["The prefix cache of other cannot be cleared, "]


@pytest.mark.parametrize("lacks_room", [False, True])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_vary_leaves_the_model_as_it_was(model, monkeypatch, lacks_room, is_interrupted):
    variants, real_send, real_choose = {}, Run._send, LaunchRequest.choose

    def send(run, call, due):
        variant = run._group.deployment
        variants[variant] = (variant.plan.max_batch, model._deployment.state, workbench.models())
        assert sum(each.state == "ready" for each in variants) == 1
        real_send(run, call, due)
        if is_interrupted and len(variants) == 2:
            raise KeyboardInterrupt

    def choose(request):
        if lacks_room and model._deployment.state == "ready":
            raise TooLargeError("It does not fit.")
        return real_choose(request)

    monkeypatch.setattr(Run, "_send", send)
    monkeypatch.setattr(LaunchRequest, "choose", choose)
    before, listed = model.info, workbench.models()
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        frame = workbench.bench(model, requests=bodies(2), concurrency=2, vary={"max_batch": [1, 2]}).frame
        assert frame.max_batch.tolist() == [1, 2]
    assert list(variants.values()) == [(size, "idle" if lacks_room else "ready", listed) for size in (1, 2)]
    assert {each.state for each in variants} == {"stopped"}
    assert (model._deployment.state, model.info, workbench.get()) == ("ready", before, model)


def test_the_magic_takes_all_of_it(bare_kernel, scripted_folder):
    bare_kernel.ok(f"%llm launch '{scripted_folder}' --engine scripted --in-kernel\ncalls = {bodies(2)}")
    bare_kernel.ok(
        "%llm bench --requests calls --rate 50,99.5 --target latency_s=60 --vary max_batch=1,2 --into it"
    )
    bare_kernel.ok("assert (it.best.name, it.frame.max_batch.tolist()) == (99.5, [1, 1, 2, 2])")
