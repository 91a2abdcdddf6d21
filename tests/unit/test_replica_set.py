"""A set of replicas, each a real supervisor of fake engines."""

from functools import partial

import pytest

from tests.support import eventually
from tests.support.fake_engine import FakeFactory, ask, ending_of, fake_plan
from workbench.engines.replicas.replica_set import ReplicaSet
from workbench.engines.supervisor.engine_supervisor import EngineSupervisor
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import LaunchError
from workbench.types.events import Accepted


@pytest.fixture
def factory():
    return FakeFactory()


@pytest.fixture
def start(factory):
    started = []

    def start():
        plan = fake_plan(replicas=(fake_plan(),) * 2)
        started.append(ReplicaSet(plan, Telemetry(), partial(EngineSupervisor, start=factory)))
        started[-1].loaded.result()
        return started[-1]

    yield start
    started[0].close()
    assert all(engine.is_closed for engine in factory.engines)


def holder(factory):
    """Return the live engine that has the test's one request."""
    return eventually(
        lambda: [engine for engine in factory.engines if engine.requests and not engine.failure]
    )[0]


def test_a_request_without_output_moves_and_is_accepted_once(start, factory):
    stream = ask(start())
    (first := holder(factory)).accept(first.requests[0])
    first.die()
    (second := holder(factory)).accept(second.requests[0])
    second.finish(second.requests[0])
    assert (stream.wait()[:-1], ending_of(stream)) == ([Accepted(1)], "length")


def test_a_request_with_output_fails_with_its_replica(start, factory):
    stream = ask(start())
    (first := holder(factory)).write(first.requests[0], "Half")
    first.die()
    assert "was lost in mid-reply" in stream.wait()[-1].failure.message


def test_a_request_that_kills_its_replicas_is_given_up(start, factory):
    stream = ask(start())
    for _ in range(3):
        holder(factory).die()
    assert "as well as the one that had this request before" in stream.wait()[-1].failure.message


def test_one_replica_that_cannot_load_fails_them_all(start, factory):
    factory.upcoming += [{}, {"load": LaunchError("There is no memory.")}]
    with pytest.raises(LaunchError, match="no memory"):
        start()
