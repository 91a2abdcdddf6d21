"""`workbench.bench` sweeps loads, models and launch options, through the same path as any other request."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from workbench.api import running
from workbench.api.commands.variants import Variants, settings_of
from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.benchmarking.figures import ENOUGH_REQUESTS, check_target, figures_of
from workbench.benchmarking.load import Run, arrivals
from workbench.benchmarking.result import Benchmark
from workbench.benchmarking.workload import RandomWords, RecordedCalls, Workload
from workbench.render.bench import label_of, load_words
from workbench.render.progress import ProgressBar
from workbench.server.serving import recorded_calls
from workbench.server.traffic.reading import Entry
from workbench.server.traffic.translation import task_of
from workbench.types.checking import check_options
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.interrupts import with_cleanup
from workbench.types.options import BenchOptions
from workbench.types.records import Progress

_LEVELS = (1, 2, 4, 8, 16)
_REQUESTS_PER_CLIENT = 2


def bench(
    model: str | Model | Sequence[str | Model] | None = None,
    *,
    requests: str | os.PathLike[str] | Iterable[Any] | None = None,
    concurrency: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    target: Mapping[str, float] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seed: int = 0,
    prompt_words: int | None = None,
    max_tokens: int | None = None,
    **unknown: object,
) -> Benchmark:
    """Measure throughput and latency at several loads. Each run starts from a cold prefix cache.

    Args:
        model: A `Model`, its name or a unique prefix of that, or a list of them. By default, the latest that
            suits the requests.
        requests: The calls that each run sends: a traffic log, an OpenAI batch file, a list of bodies, or
            rows of `Endpoint.requests`. A model gets those of its kind. By default, greedy requests of random
            words.
        concurrency: The numbers of clients to try, each from 1 to 512. By default, 1, 2, 4, 8 and 16.
        rate: In place of clients, the requests per second to try. They arrive as a Poisson process, and a
            latency counts from when its request was due.
        target: Bounds for columns of the result, such as `{"first_token_p95_s": 1}`: the most for a latency,
            the least for a speed. A failed request counts as a miss.
        vary: Launch options, each with a list of values. Each combination is launched in turn, measured and
            stopped. The model itself stays as it was.
        seed: The seed of the arrival times.
        prompt_words: The length of each random prompt, in words. By default, 64.
        max_tokens: The length of each reply to a random prompt, by default 64. With `requests`, it replaces
            their own limits.

    Returns:
        A `Benchmark`, with the measurements in `frame`, their curve in `figure`, and in `best` the highest
        load that meets the target.

    Raises:
        WorkbenchError: An argument or a line of the file is wrong, no such model is running, or a random
            prompt is refused.

    Example:
        >>> result = workbench.bench(concurrency=[1, 4, 16], target={"first_token_p95_s": 1})
        >>> result.frame["tokens_per_s"]
    """
    loads = {"concurrency": concurrency, "rate": rate}
    given = {name: list(value) if isinstance(value, range) else value for name, value in loads.items()}
    lengths = {"prompt_words": prompt_words, "max_tokens": max_tokens}
    options = check_options(BenchOptions, given | lengths | {"seed": seed} | unknown)
    if options.concurrency and options.rate:
        raise InputError("concurrency and rate are two kinds of load.", "Keep one of the two.", option="rate")
    if options.prompt_words and requests is not None:
        raise InputError("prompt_words is for random prompts, and requests has its own.", "Leave it out.")
    sweep = _Sweep(options, check_target(target), settings_of(vary))
    entries, hosts = (None, ()) if requests is None else recorded_calls(requests)
    for deployment in _find_models(model, entries):
        if entries is None:
            sweep.add(deployment, RandomWords(options.prompt_words, options.max_tokens))
        else:
            sweep.add(deployment, RecordedCalls(entries, deployment, hosts, options.max_tokens))
    return sweep.run()


def _find_models(given: object, entries: list[Entry] | None) -> list[Deployment]:
    if given is None and entries and "generate" not in (tasks := set(map(task_of, entries))):
        suited = [each for each in running.deployments() if each.info and each.info.task in tasks]
        return suited[-1:] or [running.find(None)]
    return running.find_several(given, "generate")


class _Sweep:
    """A _Sweep checks each model as it is added, and then makes all runs."""

    def __init__(
        self, options: BenchOptions, target: dict[str, float], settings: list[dict[str, Any]]
    ) -> None:
        self._target, self._settings, self._seed = target, settings, options.seed
        self._kind, levels = (
            ("rate", options.rate) if options.rate else ("concurrency", options.concurrency or _LEVELS)
        )
        self._levels = levels if isinstance(levels, tuple) else (levels,)
        self._bar = ProgressBar("Benchmark")
        self._models: list[tuple[Deployment, Workload, Variants | None]] = []
        self._rows: list[dict[str, Any]] = []
        self._notes: dict[str, None] = {}

    def add(self, deployment: Deployment, workload: Workload) -> None:
        deployment.check_takes_requests()
        deployment.check_can_wait()
        if not deployment.generates and any(
            "first_token" in name or "request_tokens" in name for name in self._target
        ):
            raise InputError(
                f"{deployment.name} writes no tokens.", "Give a target for latency_p95_s.", option="target"
            )
        variants = Variants(deployment, self._settings, self._bar) if self._settings[0] else None
        self._models.append((deployment, workload, variants))
        self._notes |= dict.fromkeys(workload.notes)

    def run(self) -> Benchmark:
        import pandas as pd

        def measure_all() -> None:
            for deployment, workload, variants in self._models:
                if variants:
                    with_cleanup(partial(self._vary, variants, deployment.name, workload), variants.restore)
                else:
                    self._measure(workload, {}, deployment)

        with_cleanup(measure_all, self._bar.close)
        if not self._rows:
            raise WorkbenchError("No variant could be measured.", " ".join(self._notes))
        frame = pd.DataFrame(self._rows).set_index(self._kind)
        return Benchmark(frame, list(self._settings[0]), self._target, list(self._notes))

    def _vary(self, variants: Variants, name: str, workload: Workload) -> None:
        for setting in self._settings:
            try:
                variants.run(setting, partial(self._measure, workload, setting))
            except WorkbenchError as error:  # the runs so far took minutes
                self._notes[f"{label_of({'model': name} | setting, setting)} is left out. {error}"] = None

    def _measure(self, workload: Workload, setting: dict[str, Any], deployment: Deployment) -> None:
        head = {"model": deployment.name} | setting
        label = label_of(head, setting)
        # This wakes an idle model, and warms a server up.
        [warm_up] = Run(deployment, lambda _: None).from_clients(workload.calls(deployment, 1), 1)
        if warm_up.failure and workload.size is None:
            raise warm_up.failure.error()
        for level in self._levels:
            count = self._count(workload, level)
            run = Run(deployment, partial(self._show, f"{label}, {load_words(self._kind, level)}", count))
            calls = workload.calls(deployment, count)
            if self._kind == "rate":
                timings = run.at_times(calls, arrivals(level, self._seed))
            else:
                timings = run.from_clients(calls, int(level))
            if failure := next((timing.failure for timing in timings if timing.failure), None):
                self._notes[f"A request to {label} failed: {failure.message}"] = None
            figures = figures_of(timings, self._target, generates=deployment.generates)
            self._rows.append({self._kind: level} | head | figures)

    def _count(self, workload: Workload, level: float) -> int:
        """Return how many calls a run sends. Each client gets at least one."""
        num_clients = 0 if self._kind == "rate" else int(level)
        if workload.size:
            return max(workload.size, num_clients)
        return max(
            num_clients * _REQUESTS_PER_CLIENT, ENOUGH_REQUESTS if self._target or not num_clients else 0
        )

    def _show(self, stage: str, total: int, done: int) -> None:
        self._bar.show(Progress(stage, done, total))
