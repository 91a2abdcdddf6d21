"""Reading a server's Prometheus page."""

from workbench.engines.external.dialects import DIALECTS
from workbench.engines.external.metrics import read_gauges


def test_metrics_are_summed_over_their_labels():
    page = (
        '# TYPE sglang:num_running_reqs gauge\nsglang:num_running_reqs{dp_rank="0"} 2\n'
        'sglang:num_running_reqs{dp_rank="1"} 3\nsglang:num_running_reqs_offline 9\n'
        'sglang:token_usage{dp_rank="0"} 0.5\nsglang:token_usage{dp_rank="1"} 0.25\n'
        "sglang:num_queue_reqs NaN\n"
    )
    gauges = read_gauges(page, DIALECTS["sglang"])
    assert (gauges.running, gauges.kv_usage, gauges.waiting, gauges.generated_tokens) == (
        5,
        0.375,
        None,
        None,
    )
