"""The watchdog's verdicts on a fake process. Its ticks are its only clock."""

from types import SimpleNamespace

import psutil
import pytest

from tests.support.fake_engine import fake_plan
from workbench.engines.supervisor.watchdog import Watchdog
from workbench.types.records import StepRecord


class FakeProcess:
    def __init__(self):
        self.state, self.cpu_s, self.read_bytes, self.descendants = psutil.STATUS_SLEEPING, 0, 0, []

    def status(self):
        if self.state is None:
            raise psutil.NoSuchProcess(1)
        return self.state

    def cpu_times(self):
        return self.cpu_s, 0

    def io_counters(self):
        return SimpleNamespace(read_bytes=self.read_bytes)

    def children(self, recursive):
        return self.descendants

    def compute(self):
        self.cpu_s += 1

    def read(self):
        self.read_bytes += 10**7


@pytest.fixture
def process(monkeypatch):
    fake = FakeProcess()
    monkeypatch.setattr(psutil, "Process", lambda _pid: fake)
    return fake


def watch(**plan):
    return Watchdog(fake_plan(**plan), pid=1)


def verdict(watchdog, awaited, each_second=lambda: None):
    """Return the second of the first verdict and its text, or None if 2,000 seconds bring none."""
    for second in range(1, 2001):
        each_second()
        if how := watchdog.tick(1, awaited):
            return second, how
    return None


def step(duration_s, prefill_tokens=0):
    zeros = dict.fromkeys(StepRecord.__struct_fields__, 0)
    return StepRecord(**zeros | {"duration_s": duration_s, "prefill_tokens": prefill_tokens})


def test_an_engine_that_nobody_waits_for_may_sleep(process):
    assert verdict(watch(), None) is None


@pytest.mark.parametrize("awaited", [None, "step"])
def test_a_suspended_process_is_found_even_when_nobody_waits(process, awaited):
    process.state = psutil.STATUS_STOPPED
    assert verdict(watch(), awaited) == (3, "its process was suspended")


def test_a_suspended_child_counts_too(process):
    process.descendants.append(child := FakeProcess())
    child.state = psutil.STATUS_STOPPED
    assert verdict(watch(), "step", process.compute) == (4, "its process was suspended")


@pytest.mark.parametrize(("awaited", "seconds"), [("step", 5), ("other", 5), ("load", 60)])
def test_a_process_that_sleeps_while_requests_wait_is_hung(process, awaited, seconds):
    assert verdict(watch(), awaited) == (seconds, f"it did no work for {seconds} s while requests waited")


@pytest.mark.parametrize(
    "plan",
    [{"device": "cuda:0"}, {"python": "python"}, {"options": {"hosts": "a,b"}}, {"in_kernel": True}],
    ids=str,
)
def test_sleep_is_no_sign_where_the_work_is_done_elsewhere(process, plan):
    assert verdict(watch(**plan), "step") == (600, "it got no further for 600 s")


def test_reading_the_disk_and_a_childs_computing_count_as_work(process):
    assert verdict(watch(), "load", process.read)[0] == 600
    process.descendants.append(child := FakeProcess())
    assert verdict(watch(), "step", child.compute)[0] == 600


@pytest.mark.parametrize(
    ("steps", "awaited", "seconds"),
    [
        ([], "step", 600),
        ([step(0.1)], "step", 30),
        ([step(0.1)], "other", 600),
        ([step(3), step(0.1)], "step", 60),
        ([step(1, prefill_tokens=64)], "step", 80),  # A full step has four times as many tokens.
        ([step(1, prefill_tokens=8)], "step", 30),
    ],
)
def test_a_busy_process_gets_twenty_of_its_longest_steps(process, steps, awaited, seconds):
    watchdog = watch()
    for record in steps:
        watchdog.record_progress(record)
    assert verdict(watchdog, awaited, process.compute) == (seconds, f"it got no further for {seconds} s")


def test_steps_in_the_kernel_are_not_timed(process):
    (watchdog := watch(in_kernel=True)).record_progress(step(0.1))
    assert verdict(watchdog, "step")[0] == 600


def test_progress_and_a_rest_restart_the_timers(process):
    watchdog = watch()
    assert verdict(watchdog, "step", watchdog.record_progress) is None
    assert verdict(watchdog, "step", lambda: watchdog.tick(1, None)) is None


def test_a_process_that_has_gone_raises_nothing(process):
    process.state = None
    assert verdict(watch(), None) is None


def test_it_can_be_turned_off(process, monkeypatch):
    monkeypatch.setenv("WORKBENCH_WATCHDOG", "off")
    process.state = psutil.STATUS_STOPPED
    assert verdict(watch(), "step") is None
