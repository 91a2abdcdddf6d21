"""Score one variant's answers, row by row."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.api.tasks.answer_start import common_length
from workbench.api.tasks.table.row_result import RowResult
from workbench.evaluation.divergence import Divergence
from workbench.evaluation.gold import Gold, Metric, checked_score, folded
from workbench.evaluation.statistics import Scores
from workbench.evaluation.variants import Variant


@dataclass
class Judged:
    """Judged holds a variant's outcome on each row that counts. `rows` has their places in its job."""

    variant: Variant
    rows: list[int]
    answers: list[Any]
    golds: list[Any]
    errors: list[str | None]
    scores: Scores
    field_scores: dict[str, float] = field(default_factory=dict)
    labels: list[tuple[Any, Any]] = field(default_factory=list)  # gold and answer, if each row has just one
    parts_at: list[int | None] | None = None  # None for a row whose answer is the reference's
    agreement: float | None = None
    divergences: list[Divergence] | None = None

    def compare_with(self, reference: Variant) -> None:
        pairs = [(self.variant.results[row], reference.results[row]) for row in self.rows]
        self.parts_at = [
            None if _is_same(own, theirs) else common_length(own.text or "", theirs.text or "")
            for own, theirs in pairs
        ]
        self.agreement = self.parts_at.count(None) / len(self.parts_at)


def by_gold(variant: Variant, gold: Gold, metric: Metric | None) -> Judged:
    results, rows = variant.results, list(range(len(variant.results)))
    answers, errors = [result.value for result in results], [result.error for result in results]
    labels = [] if metric else gold.by_field(variant.job._columns)
    hits = [
        {name: not error and folded(_part(answer, name)) == folded(own) for name, own in label.items()}
        for label, answer, error in zip(labels, answers, errors, strict=False)
    ]
    if metric:
        typed, index = gold.typed(variant.job._columns), variant.job._prompts.index
        scores = [
            0.0 if errors[row] else checked_score(metric, answers[row], typed[row], index[row])
            for row in rows
        ]
    else:
        scores = [sum(own.values()) / max(1, len(own)) for own in hits]
    judged = Judged(variant, rows, answers, gold.labels, errors, np.array(scores))
    fields = list(dict.fromkeys(name for own in hits for name in own))
    judged.field_scores = {
        name: float(np.mean([own[name] for own in hits if name in own]))
        for name in fields
        if name is not None
    }
    if len(fields) == 1:
        judged.labels = [
            (label.get(fields[0]), _part(answer, fields[0]))
            for label, answer in zip(labels, answers, strict=True)
        ]
    return judged


def by_reference(variant: Variant, reference: Variant, rows: list[int], metric: Metric | None) -> Judged:
    """Take the reference's answers for gold. One that the token limit cut is compared as far as it goes."""
    own, theirs = ([each.results[row] for row in rows] for each in (variant, reference))
    answers, golds = (
        [result.text if result.value is None else result.value for result in each] for each in (own, theirs)
    )
    errors = [result.error if result.text is None else None for result in own]
    scores = [
        0.0
        if error
        else checked_score(metric, answer, gold, variant.job._prompts.index[row])
        if metric
        else float(_is_same(one, other))
        for row, error, answer, gold, one, other in zip(
            rows, errors, answers, golds, own, theirs, strict=True
        )
    ]
    labels = list(zip(golds, answers, strict=True)) if variant.task.choices else []
    return Judged(variant, rows, answers, golds, errors, np.array(scores), labels=labels)


def _part(answer: Any, name: str | None) -> Any:
    return answer if name is None else answer.get(name) if isinstance(answer, dict) else None


def _is_same(own: RowResult, theirs: RowResult) -> bool:
    if own.text is None or theirs.text is None:
        return False
    return own.text.strip() == theirs.text.strip() or (own.value is not None and own.value == theirs.value)
