"""Evaluation is the result of `workbench.evaluate`."""

import math
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.evaluation import statistics
from workbench.evaluation.divergence import Divergence
from workbench.evaluation.judging import Judged
from workbench.render.evaluation import ScoreRow, evaluation_card
from workbench.render.page import Bundle, in_notebook

if TYPE_CHECKING:
    from workbench.evaluation.panel import EvaluationPanel

BEST, WORSE, UNCLEAR = "best", "worse than the best", "not told apart from the best"


class Evaluation:
    """An Evaluation holds the scores of `workbench.evaluate`. A notebook shows it as a panel.

    Attributes:
        summary: A DataFrame with a row for each `prompt`, `model` and setting. `score` is the mean over its
            `rows`, and `low` and `high` bound its 95% interval. `errors` counts the rows that failed, and
            `left_out` those without a gold label. `prompt_tokens` and `seconds` are totals. `p_value` is that
            of a paired test against the best, and `verdict` says what follows from it. A schema adds
            `score_FIELD`, and a reference adds `agreement` and `kl`.
        frame: A DataFrame with a row for each of those and each input row, on the input's index: `answer`,
            `gold`, `score` and `error`. A reference adds `kl`, and `parts_at`: the number of characters that
            an answer shares with the reference's, if the two differ.
        notes: What to know before trusting the scores.
    """

    def __init__(self, judged: list[Judged], num_left_out: int, notes: list[str]) -> None:
        self._judged, self.notes = judged, notes
        self._panel: EvaluationPanel | None = None
        self._best = max(range(len(judged)), key=lambda at: judged[at].scores.mean())
        others = [at for at in range(len(judged)) if at != self._best]
        p_values = [statistics.paired_p_value(judged[at].scores, judged[self._best].scores) for at in others]
        verdicts = [WORSE if is_so else UNCLEAR for is_so in statistics.are_significant(p_values)]
        p_values.insert(self._best, math.nan)
        verdicts.insert(self._best, BEST)
        self.summary = pd.DataFrame(map(_summary_of, judged)).assign(
            left_out=num_left_out, p_value=p_values, verdict=verdicts
        )
        self.frame = pd.concat(map(_frame_of, judged))

    @property
    def best(self) -> "pd.Series[Any]":
        """Return the row of `summary` with the highest score. Others may not be told apart from it."""
        return self.summary.iloc[self._best]

    @property
    def _conclusion(self) -> str:
        best, count = f"“{self._judged[self._best].variant.label}”", len(self._judged[0].rows)
        unclear = [
            f"“{own.variant.label}”"
            for own, verdict in zip(self._judged, self.summary["verdict"], strict=True)
            if verdict == UNCLEAR
        ]
        if unclear:
            others = " or ".join(unclear)
            return (
                f"{best} has the highest score, but these {count:,} rows cannot tell it apart from {others}."
            )
        return f"{best} is better than each of the others, on {count:,} rows." if self._judged[1:] else ""

    @property
    def _score_rows(self) -> list[ScoreRow]:
        return [
            ScoreRow(own.variant.label, **{name: row.get(name) for name in ScoreRow._fields[1:]})
            for own, row in zip(self._judged, self.summary.to_dict("records"), strict=True)
        ]

    def _card(self) -> Bundle:
        return evaluation_card(self._score_rows, self._conclusion, self.notes)

    def __repr__(self) -> str:
        return self._card()["text/plain"]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if not in_notebook():
            display(self._card(), raw=True)
            return
        from workbench.evaluation.panel import EvaluationPanel

        self._panel = self._panel or EvaluationPanel(
            self._judged, self._best, self._score_rows, self._conclusion, self.notes
        )
        display(self._panel)


def _summary_of(judged: Judged) -> dict[str, Any]:
    variant, (low, high) = judged.variant, statistics.interval(judged.scores)
    row = variant.names | {"score": float(judged.scores.mean()), "low": low, "high": high}
    row |= {f"score_{name}": score for name, score in judged.field_scores.items()}
    if judged.agreement is not None:
        total, count = (sum(part) for part in zip(*judged.divergences or [Divergence(0, 0)], strict=True))
        row |= {"agreement": judged.agreement, "kl": total / count if count else math.nan}
    tokens = variant.count_prompt_tokens()
    costs = {"prompt_tokens": math.nan if tokens is None else tokens, "seconds": variant.seconds}
    return row | {"errors": sum(map(bool, judged.errors))} | costs | {"rows": len(judged.rows)}


def _frame_of(judged: Judged) -> pd.DataFrame:
    count = len(judged.rows)
    columns: dict[str, Any] = {name: [value] * count for name, value in judged.variant.names.items()}
    columns |= {
        "answer": pd.Series(judged.answers, dtype=object),
        "gold": pd.Series(judged.golds, dtype=object),
    }
    columns |= {"score": judged.scores, "error": pd.Series(judged.errors, dtype=object)}
    if judged.parts_at is not None:
        means = [
            total / tokens if tokens else math.nan
            for total, tokens in judged.divergences or [Divergence(0, 0)] * count
        ]
        columns |= {"kl": means, "parts_at": pd.Series(judged.parts_at, dtype="Int64")}
    return pd.DataFrame(columns).set_axis(judged.variant.job._prompts.index[judged.rows])
