"""Routing among replicas, and merging what they report."""

from workbench.engines.replicas.merger import Merger
from workbench.engines.replicas.router import Router
from workbench.engines.telemetry.store import Telemetry
from workbench.types.records import EngineReport, EngineStatus, Gauges
from workbench.types.requests import CompletionRequest


def test_a_prefix_draws_requests_until_its_replica_is_overloaded():
    router, (one, other) = Router(2, max_batch=8), (CompletionRequest(prompt=c * 200) for c in "ab")
    assert [router.choose(request, {0: 0, 1: 0}) for request in (one, other, other, one)] == [0, 1, 1, 0]
    assert [router.choose(one, loads) for loads in ({0: 2, 1: 0}, {0: 7, 1: 3}, {0: 3, 1: 0})] == [0, 0, 1]
    assert [router.choose(other, loads) for loads in ({0: 7, 1: 7}, {0: 7, 1: 8})] == [1, 0]
    router.reset(1, kv_tokens=48)
    for letter in "cd":  # the second pushes the first out of so small a cache
        router.choose(CompletionRequest(prompt=letter * 200), {1: 0})
    assert [router.choose(CompletionRequest(prompt=c * 200), {0: 0, 1: 1}) for c in "cd"] == [0, 1]


def test_servers_metrics_add_up():
    merger = Merger(telemetry := Telemetry(), 2)
    for replica in (1, 0):
        reading = Gauges(time=5 - replica, running=2 + replica, kv_usage=replica / 2)
        merger.merge(replica, EngineReport(engine_status=EngineStatus("ready")))
        merger.merge(replica, EngineReport(gauges=[reading]))
    assert telemetry.snapshot().gauges[-1] == Gauges(time=5, running=5, kv_usage=0.25)
