"""A table job's progress: in the cell, on a terminal, or as one line in a log."""

import sys
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from workbench.render.cards import badge, notes_html
from workbench.render.live import LiveOutput
from workbench.render.page import Bundle, bundle, in_notebook, printable

_CELL_CHARS = 200


class Row(NamedTuple):
    label: str
    cells: str
    answer: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Standing:
    title: str
    status: str
    total: int
    done: int
    computed: int  # these four are among `done`
    reused: int
    failed: int
    cut: int
    seconds: float
    latest: list[Row]
    notes: list[str]


class JobView:
    def __init__(self) -> None:
        self._output = LiveOutput() if in_notebook() else None

    def show(self, standing: Standing) -> None:
        if self._output:
            self._output.show(job_bundle(standing))
        elif sys.stderr.isatty():
            print(f"\r{summary(standing)}\x1b[K", end="", file=sys.stderr, flush=True)

    def close(self, standing: Standing) -> None:
        if self._output:
            self._output.show(job_bundle(standing))
        else:
            print("\r\x1b[K" * sys.stderr.isatty() + printable(_text(standing)), file=sys.stderr)


def summary(standing: Standing) -> str:
    return " · ".join(filter(None, (_counts(standing), _pace(standing))))


def job_bundle(standing: Standing) -> Bundle:
    rows = "".join(
        f'<tr><td class="wb-muted">{_short(row.label)}</td><td>{_short(row.cells)}</td>'
        + (f'<td class="wb-wrong">{_short(row.error)}' if row.error else f"<td>{_short(row.answer)}")
        + "</td></tr>"
        for row in standing.latest
    )
    head = "<thead><tr><th>Row</th><th>Input</th><th>Answer</th></tr></thead>"
    has_errors = standing.status != "running" and standing.failed + standing.cut
    notes = [*standing.notes, *(["The column error has each marked row's reason."] if has_errors else [])]
    html = (
        f'<div class="wb-card"><div class="wb-head"><b>{escape(standing.title)}</b>{badge(standing.status)}'
        f'<span class="wb-muted wb-end">{_pace(standing)}</span></div>'
        f'<progress value="{standing.done}" max="{standing.total or 1}" aria-label="Rows done"></progress>'
        f'<div class="wb-counts">{_counts(standing)}</div>'
        + (
            f'<table class="wb-latest" aria-label="Latest rows">{head}<tbody>{rows}</tbody></table>'
            if rows
            else ""
        )
        + f"{notes_html(notes)}</div>"
    )
    return bundle(_text(standing), html, "card", "job")


def _text(standing: Standing) -> str:
    return "\n".join([f"{standing.title}: {standing.status}, {summary(standing)}", *standing.notes])


def _counts(standing: Standing) -> str:
    parts = {"reused": standing.reused, "failed": standing.failed, "cut off": standing.cut}
    others = (f"{count:,} {what}" for what, count in parts.items() if count)
    return " · ".join([f"{standing.done:,} of {standing.total:,} rows", *others])


def _pace(standing: Standing) -> str:
    if not standing.computed:
        return ""
    rate = standing.computed / standing.seconds
    left = f"{_duration((standing.total - standing.done) / rate)} left"
    speed = f"{rate:,.1f} rows/s" if rate >= 1 else f"{1 / rate:,.1f} s a row"
    return f"{speed} · {left if standing.status == 'running' else 'took ' + _duration(standing.seconds)}"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(1, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _short(text: str) -> str:
    return escape(text[:_CELL_CHARS] + "…" * (len(text) > _CELL_CHARS))
