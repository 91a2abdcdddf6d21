"""Render several replies side by side."""

from dataclasses import dataclass
from html import escape

from workbench.render.page import Bundle, bundle
from workbench.render.reply import reply_html, reply_text
from workbench.types.events import Round


@dataclass(frozen=True)
class Column:
    """A Column holds what is shown of one reply in a comparison."""

    title: str
    settings: str
    rounds: list[Round]
    tokens_per_s: float | None
    footer: str
    error: str
    is_live: bool
    is_data: bool


def comparison_bundle(columns: list[Column]) -> Bundle:
    fastest = max((column.tokens_per_s or 0 for column in columns), default=0)
    text = "\n\n".join(
        "\n".join(filter(None, (f"{c.title} {c.settings}".strip(), reply_text(c.rounds), c.error, c.footer)))
        for c in columns
    )
    html = "".join(_column(column, fastest) for column in columns)
    return bundle(text, f'<div class="wb-columns">{html}</div>', "card", "prose", "compare")


def _column(column: Column, fastest: float) -> str:
    speed = column.tokens_per_s
    return (
        f'<div class="wb-card"><div><b>{escape(column.title)}</b>'
        f'<div class="wb-label">{escape(column.settings)}</div></div>'
        f'<div class="wb-speed"><div><div style="width:{(speed or 0) / (fastest or 1):.0%}"></div></div>'
        f'<span class="wb-label">{f"{speed:.1f} tokens/s" if speed else ""}</span></div>'
        f"<div>{reply_html(column.rounds, is_data=column.is_data, is_live=column.is_live)}"
        + (f'<div class="wb-note">{escape(column.error)}</div>' if column.error else "")
        + f'</div><div class="wb-label">{escape(column.footer)}</div></div>'
    )
