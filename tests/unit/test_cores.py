"""How many threads a step gets."""

import time

import pytest

from workbench.engines.runners import cores


@pytest.fixture
def counts_after(monkeypatch):
    """For windows of a second, each given as the cores that we used and those that were spare."""

    def run(most, windows):
        usage, counts = cores.CpuTimes(-1000, 0, 0), [most]
        monkeypatch.setattr(cores, "read_cpu_times", lambda: usage)
        threads, result = cores.Threads(most, counts.append), []
        for own, spare in windows:
            usage = cores.CpuTimes(usage.clock + 1, usage.own + own, usage.spare + spare)
            threads.adjust()
            result.append(counts[-1])
        return result

    return run


def test_a_busy_cell_gets_its_core_and_gives_it_back(counts_after):
    assert counts_after(2, [(1.8, 0.1), (1.3, 0), (1, 0), (1, 0.9), (1.9, 0)]) == [2, 1, 1, 2, 2]
    assert counts_after(8, [(5.2, 0), (5, 40), (0.5, 0)]) == [5, 8, 1]


def test_what_happened_during_a_rest_does_not_count(counts_after):
    assert counts_after(2, [(1, 0), (0.01, 0.2)]) == [1, 2]


def test_on_a_full_host_it_tries_all_threads_now_and_then(counts_after):
    assert counts_after(4, [(1, 0)] * 120).count(4) == 2


def test_the_real_clocks_add_up():
    before = cores.read_cpu_times()
    while time.process_time() - before.own < 0.1:
        pass
    seconds, own, spare = (now - then for now, then in zip(cores.read_cpu_times(), before, strict=True))
    assert own >= 0.1
    assert 0 <= spare <= (seconds + 0.05) * cores.psutil.cpu_count()
