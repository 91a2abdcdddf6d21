"""Render a reply: its folded reasoning, its text, and its tool calls with their results."""

import json
from contextlib import suppress
from html import escape

from workbench.render.markdown import to_html
from workbench.render.page import Bundle, bundle
from workbench.types.events import Round, ToolResult
from workbench.types.requests import ToolCall

_EXCERPT_CHARS = 90
# It selects the code, so that the keyboard can copy it where a page may not.
_COPY = (
    '<button type="button" class="wb-copy" '
    'onclick="getSelection().selectAllChildren(this.nextElementSibling);'
    "if (document.execCommand('copy')) this.textContent = 'Copied'\">Copy</button>"
)


def reply_bundle(rounds: list[Round], footer: str, *, is_data: bool = False, is_live: bool = False) -> Bundle:
    html = reply_html(rounds, is_data=is_data, is_live=is_live)
    return bundle(reply_text(rounds), f'{html}<div class="wb-label">{escape(footer)}</div>', "prose")


def with_copy_buttons(shown: Bundle) -> Bundle:
    """Give each block of code a button. A model's own tags are escaped, so only the renderer's match."""
    return shown | {"text/html": shown["text/html"].replace("<pre><code", f"<pre>{_COPY}<code")}


def reply_text(rounds: list[Round]) -> str:
    lines = []
    for round_ in rounds:
        if round_.text:
            lines.append(round_.text)
        lines += map(_signature, round_.calls)
        lines += (f"→ {result.content}" for result in round_.results.values())
    return "\n".join(lines)


def reply_html(rounds: list[Round], *, is_data: bool = False, is_live: bool = False) -> str:
    """Render a reply's rounds. `is_live` means that it is still being generated.

    With `is_data` the text is shown verbatim, since Markdown would swallow its asterisks and backslashes.
    """
    parts = []
    for round_ in rounds:
        if round_.reasoning:
            parts.append(
                _reasoning(
                    round_.reasoning, is_live and round_ is rounds[-1] and not (round_.text or round_.calls)
                )
            )
        if round_.text or not (round_.calls or round_.reasoning):
            verbatim = f'<div class="wb-prose"><pre class="wb-data">{escape(round_.text)}</pre></div>'
            parts.append(verbatim if is_data and round_.text else to_html(round_.text))
        parts += (_call(call, round_.results.get(call.id)) for call in round_.calls)
    return "".join(parts)


def _reasoning(text: str, is_going_on: bool) -> str:
    title = "Thinking…" if is_going_on else "Reasoning"
    preview = " ".join(text[-_EXCERPT_CHARS:].split()) if is_going_on else f"{len(text.split()):,} words"
    return _fold(f"<b>{title}</b>", preview, f'<div class="wb-thought">{escape(text)}</div>')


def _call(call: ToolCall, result: ToolResult | None) -> str:
    signature = _signature(call)
    body = f"<pre>{escape(signature)}</pre>" + (f"<pre>{escape(result.content)}</pre>" if result else "")
    preview = f"→ {_short(result.content)}" if result else ""
    classes = "wb-call wb-failed" if result and result.is_error else "wb-call"
    return _fold(f"<code>{escape(_short(signature))}</code>", preview, body, classes)


def _fold(title_html: str, preview: str, body_html: str, classes: str = "") -> str:
    summary = f'<summary>{title_html} <span class="wb-muted">{escape(preview)}</span></summary>'
    return f'<details class="wb-fold {classes}">{summary}{body_html}</details>'


def _short(text: str) -> str:
    return " ".join(text[:_EXCERPT_CHARS].split()) + ("…" if len(text) > _EXCERPT_CHARS else "")


def _signature(call: ToolCall) -> str:
    with suppress(ValueError, AttributeError):
        arguments = json.loads(call.arguments).items()
        return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in arguments)})"
    return f"{call.name}({call.arguments})"
