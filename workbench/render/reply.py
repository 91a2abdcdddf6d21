"""A reply: its reasoning folded, its text, and its tool calls with their results."""

import json
from contextlib import suppress
from html import escape

from workbench.render.markdown import to_html
from workbench.render.page import Bundle, bundle
from workbench.types.events import Round, ToolResult
from workbench.types.requests import ToolCall

_EXCERPT_CHARS = 90


def reply_bundle(rounds: list[Round], footer: str, *, is_data: bool = False, is_live: bool = False) -> Bundle:
    html = reply_html(rounds, is_data=is_data, is_live=is_live)
    return bundle(reply_text(rounds), f'{html}<div class="wb-label">{escape(footer)}</div>', "prose")


def reply_text(rounds: list[Round]) -> str:
    lines = []
    for said in rounds:
        lines += [said.text] if said.text else []
        lines += map(_signature, said.calls)
        lines += (f"→ {result.content}" for result in said.results.values())
    return "\n".join(lines)


def reply_html(rounds: list[Round], *, is_data: bool = False, is_live: bool = False) -> str:
    """Markdown would eat the asterisks and backslashes of data."""
    parts = []
    for said in rounds:
        if said.reasoning:
            parts.append(
                _thought(said.reasoning, is_live and said is rounds[-1] and not (said.text or said.calls))
            )
        if said.text or not (said.calls or said.reasoning):
            verbatim = f'<div class="wb-prose"><pre class="wb-data">{escape(said.text)}</pre></div>'
            parts.append(verbatim if is_data and said.text else to_html(said.text))
        parts += (_call(call, said.results.get(call.id)) for call in said.calls)
    return "".join(parts)


def _thought(text: str, is_going_on: bool) -> str:
    title = "Thinking…" if is_going_on else "Reasoning"
    glimpse = " ".join(text[-_EXCERPT_CHARS:].split()) if is_going_on else f"{len(text.split()):,} words"
    return _fold(f"<b>{title}</b>", glimpse, f'<div class="wb-thought">{escape(text)}</div>')


def _call(call: ToolCall, result: ToolResult | None) -> str:
    signature = _signature(call)
    body = f"<pre>{escape(signature)}</pre>" + (f"<pre>{escape(result.content)}</pre>" if result else "")
    glimpse = f"→ {_short(result.content)}" if result else ""
    classes = "wb-call wb-failed" if result and result.is_error else "wb-call"
    return _fold(f"<code>{escape(_short(signature))}</code>", glimpse, body, classes)


def _fold(title_html: str, glimpse: str, body_html: str, classes: str = "") -> str:
    summary = f'<summary>{title_html} <span class="wb-muted">{escape(glimpse)}</span></summary>'
    return f'<details class="wb-fold {classes}">{summary}{body_html}</details>'


def _short(text: str) -> str:
    return " ".join(text[:_EXCERPT_CHARS].split()) + "…" * (len(text) > _EXCERPT_CHARS)


def _signature(call: ToolCall) -> str:
    with suppress(ValueError, AttributeError):
        arguments = json.loads(call.arguments).items()
        return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in arguments)})"
    return f"{call.name}({call.arguments})"
