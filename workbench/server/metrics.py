"""This route serves /metrics for Prometheus. What an engine does not report is left out."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.server.http.routing import new_router
from workbench.server.http.tracker import RequestTracker, tracker_of
from workbench.types.records import RUNNING

router = new_router()
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished requests"),
    "cached_tokens": ("cached_tokens", "Those of them that came from the cache"),
    "completion_tokens": ("generated_tokens", "Tokens generated for finished requests"),
    "num_preemptions": ("preemptions", "Preemptions of finished requests"),
}
_GAUGES = {
    "model_up": "Whether the model takes requests and is not being restarted",
    "requests_running": "Requests that are being computed",
    "requests_waiting": "Requests that are queued or preempted",
    "kv_cache_usage_ratio": "Share of the KV cache that open requests hold",
}


class _Collector(Collector):
    """This collector reads the tracker and each model's telemetry at every scrape."""

    def __init__(self, tracker: RequestTracker) -> None:
        self._tracker = tracker

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily("workbench_http_responses", "By status", labels=["status"])
        for status, count in self._tracker.statuses.items():
            responses.add_metric([str(status)], count)
        yield responses
        deployments = [deployment for deployment in running.deployments() if deployment.has_own_engine]
        readings = {deployment.name: _gauges(deployment) for deployment in deployments}
        for name, about in _GAUGES.items():
            gauge = GaugeMetricFamily(f"workbench_{name}", about, labels=["model"])
            for model, values in readings.items():
                if (value := values[name]) is not None:
                    gauge.add_metric([model], value)
            yield gauge
        yield from _sums(deployments)


def _gauges(deployment: Deployment) -> dict[str, float | None]:
    report, info = deployment.telemetry.snapshot(last=0), deployment.info
    num_running = sum(record.phase in RUNNING for record in report.requests)
    usage = report.gauges[-1].kv_usage if report.gauges else None
    if info and info.num_blocks:
        usage = sum(block.state != "idle" for block in report.blocks.values()) / info.num_blocks
    return {
        "model_up": float(deployment.status == "ready"),
        "requests_running": num_running,
        "requests_waiting": len(report.requests) - num_running,
        "kv_cache_usage_ratio": usage,
    }


def _sums(deployments: list[Deployment]) -> Iterator[Metric]:
    totals = {deployment.name: deployment.telemetry.totals() for deployment in deployments}
    finished = CounterMetricFamily(
        "workbench_requests", "Finished requests", labels=["model", "finish_reason"]
    )
    for model, sums in totals.items():
        for reason, count in sums.requests.items():
            finished.add_metric([model, reason], count)
    yield finished
    for field, (name, about) in _COUNTERS.items():
        counter = CounterMetricFamily(f"workbench_{name}", about, labels=["model"])
        for model, sums in totals.items():
            if field in sums.counts:
                counter.add_metric([model], sums.counts[field])
        yield counter
    for field, name in (("first_token", "time_to_first_token"), ("duration", "request_duration")):
        family = HistogramMetricFamily(f"workbench_{name}_seconds", "Since submission", labels=["model"])
        for model, sums in totals.items():
            times = getattr(sums, field)
            buckets = zip(map(floatToGoString, times.bounds_s), accumulate(times.counts), strict=True)
            family.add_metric([model], list(buckets), times.sum_s)
        yield family


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(generate_latest(_Collector(tracker_of(http))), media_type=CONTENT_TYPE_LATEST)
