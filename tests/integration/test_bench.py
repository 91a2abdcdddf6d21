"""The concurrency sweep. Its speeds are not asserted, only what it does and what it counts."""

import pytest

import workbench
from tests.support import faults, servers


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
    ],
)
def test_a_mistake_is_named(launch, scripted_folder, options, message):
    launch(scripted_folder, context=128)
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.bench("tiny", **options)
