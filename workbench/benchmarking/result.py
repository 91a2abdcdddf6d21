"""Benchmark is the result of `workbench.bench`."""

import math
from typing import TYPE_CHECKING, Any

from workbench.benchmarking.figures import ENOUGH_REQUESTS
from workbench.render import cards
from workbench.render.bench import curve, label_of, load_words
from workbench.render.page import Bundle, bundle, in_notebook

if TYPE_CHECKING:
    import pandas as pd


class Benchmark:
    """A Benchmark holds the measurements of `workbench.bench`. A notebook shows its table and its curve.

    Attributes:
        frame: A DataFrame with a row for each run, indexed by `concurrency` or `rate`. After `model` and the
            varied options come `tokens_per_s` and `requests_per_s`, of all clients together.
            `request_tokens_per_s` (after the first token), `first_token_s` and `latency_s` are medians, and
            `first_token_p95_s` and `latency_p95_s` are 95th percentiles. `requests` and `errors` are counts,
            `few_requests` marks a run too short for its percentiles, and `meets_target` is None without a
            target. A value is NaN if a server does not report the counts for it.
        notes: What to know before trusting the figures, such as calls that were left out.
    """

    def __init__(
        self, frame: "pd.DataFrame", varied: list[str], target: dict[str, float], notes: list[str]
    ) -> None:
        self.frame, self.notes = frame, notes
        self._varied, self._target = varied, target

    @property
    def best(self) -> "pd.Series[Any] | None":
        """Return the row of the highest load that meets the target, or None. Of equal loads, the fastest.

        Its `name` is that load.
        """
        met = self.frame[self.frame["meets_target"].eq(True)]
        order = [str(met.index.name), "tokens_per_s", "requests_per_s"]
        return met.sort_values(order, na_position="first").iloc[-1] if len(met) else None

    @property
    def figure(self) -> Any:
        """Return a plotly figure of throughput against latency, with a point for each run and the target."""
        return curve(self.frame, self._varied, self._target)

    @property
    def _verdict(self) -> list[str]:
        if not self._target:
            return []
        if (best := self.best) is None:
            return ["No run meets the target."]
        load = load_words(self.frame.index.name, best.name)
        return [f"The highest load that meets the target is {load}, on {label_of(best, self._varied)}."]

    @property
    def _table(self) -> Bundle:
        """Return the table to show, with a star on each percentile of too few requests."""

        def waits(row: Any, name: str) -> str:
            star = "*" if row["few_requests"] else ""
            median, high = row[f"{name}_s"], row[f"{name}_p95_s"]
            return "" if math.isnan(median) else f"{median:.2f} / {high:.2f}{star}"

        header = ["Load", "Model", "Tokens/s", "Requests/s", "First token, s", "Latency, s", "Errors"]
        rows = [
            [
                load_words(self.frame.index.name, load),
                label_of(row, self._varied),
                "" if math.isnan(row["tokens_per_s"]) else f"{row['tokens_per_s']:,.0f}",
                f"{row['requests_per_s']:,.2f}",
                waits(row, "first_token"),
                waits(row, "latency"),
                f"{row['errors']:,} of {row['requests']:,}",
                *(["met" if row["meets_target"] else "missed"] if self._target else []),
            ]
            for load, row in zip(self.frame.index, self.frame.to_dict("records"), strict=True)
        ]
        return cards.table(header + (["Target"] if self._target else []), rows)

    @property
    def _remarks(self) -> list[str]:
        legend = "Waits are the median / the 95th percentile."
        if self.frame["few_requests"].any():
            legend += f" A star marks a rough one, from fewer than {ENOUGH_REQUESTS} requests."
        return [*self.notes, legend]

    def __repr__(self) -> str:
        return "\n".join([self._table["text/plain"], *self._verdict, *self._remarks])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        verdict = "".join(f"<p><b>{cards.prose(line)}</b></p>" for line in self._verdict)
        below = bundle(repr(self), verdict + cards.notes_html(self._remarks))
        display(below | {"text/html": self._table["text/html"] + below["text/html"]}, raw=True)
        if in_notebook():  # in a terminal, plotly would open a browser
            display(self.figure)
