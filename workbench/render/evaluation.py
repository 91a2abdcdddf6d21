"""Render an evaluation's scores, for its panel and for a saved notebook."""

import math
from html import escape
from typing import Any, NamedTuple

from workbench.render import cards
from workbench.render.page import Bundle, bundle


class ScoreRow(NamedTuple):
    """A ScoreRow holds a variant's figures. An unknown one is NaN, and one that does not apply is None."""

    label: str
    score: Any
    low: Any
    high: Any
    errors: Any
    prompt_tokens: Any
    seconds: Any
    p_value: Any
    verdict: Any
    agreement: Any
    kl: Any


def scores_html(rows: list[ScoreRow]) -> str:
    """Return the table of scores, with each interval drawn on one scale."""
    ends = [end for row in rows for end in (row.low, row.score, row.high) if not math.isnan(end)]
    least, most = min(0, *ends), max(1, *ends)

    def place(value: float) -> str:
        return f"{100 * (value - least) / (most - least):.1f}%"

    header, lines = _cells(rows)
    body = []
    for index, (row, (label, *others)) in enumerate(zip(rows, lines, strict=True)):
        reach = (
            ""
            if math.isnan(row.low)
            else f'<i style="left:{place(row.low)};right:calc(100% - {place(row.high)})"></i>'
        )
        classes = "wb-interval wb-best" if row.verdict == "best" else "wb-interval"
        drawn = f'<div class="{classes}">{reach}<b style="left:{place(row.score)}"></b></div>'
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in others)
        body.append(f'<tr data-variant="{index}"><td>{escape(label)}</td><td>{drawn}</td>{cells}</tr>')
    head = "".join(f"<th>{escape(title)}</th>" for title in (header[0], "", *header[1:]))
    content = f"<thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody>"
    return f'<table class="wb-table wb-scores">{content}</table>'


def evaluation_card(rows: list[ScoreRow], conclusion: str, notes: list[str]) -> Bundle:
    text = "\n".join(filter(None, [cards.table(*_cells(rows))["text/plain"], conclusion, *notes]))
    content = f"{scores_html(rows)}<p>{escape(conclusion)}</p>{cards.notes_html(notes)}"
    html = f'<div class="wb-card wb-wide"><b>Evaluation</b>{content}</div>'
    return bundle(text, html, "card", "evaluation")


def _cells(rows: list[ScoreRow]) -> tuple[list[str], list[list[str]]]:
    columns = {
        "Variant": [row.label for row in rows],
        "Score (95%)": [
            f"{row.score:.3f}" + ("" if math.isnan(row.low) else f" ({row.low:.2f} to {row.high:.2f})")
            for row in rows
        ],
        "Agreement": [_number(row.agreement, ".3f") if row.agreement != row.score else "" for row in rows],
        "KL": [_number(row.kl, ".3g") for row in rows],
        "Failed": [f"{row.errors:,}" for row in rows],
        "Prompt tokens": [_number(row.prompt_tokens, ",.0f") for row in rows],
        "Seconds": [_number(row.seconds, ",.1f") for row in rows],
        "Against the best": [_verdict(row) if rows[1:] else "" for row in rows],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    return list(shown), list(map(list, zip(*shown.values(), strict=True)))


def _number(value: float | None, form: str) -> str:
    return "" if value is None or math.isnan(value) else format(value, form)


def _verdict(row: ScoreRow) -> str:
    if row.verdict == "best":
        return "best"
    chance = "p < 0.001" if row.p_value < 0.001 else f"p = {row.p_value:.2g}"
    return f"{'worse' if row.verdict.startswith('worse') else 'cannot tell'}, {chance}"
