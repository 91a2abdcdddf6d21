"""Put parts of the notebook before a prompt, and cut them to fit the model's context."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import PreparedRequest
from workbench.api.tasks.scoring import tokenize
from workbench.kernel_ext.cell_history import CellHistory
from workbench.kernel_ext.output import show_bundle
from workbench.render.cards import notes_html
from workbench.render.page import bundle, printable
from workbench.types.errors import ContextLengthError, InputError

_MAX_CELLS = 1000
_REPLY_TOKENS = 512  # are kept free, unless max_tokens says otherwise
_CHARS_PER_TOKEN = 2.5  # for a server that cannot tokenize; code and tables have short tokens
_UNKNOWN_CONTEXT = 8192
_LEAST_CHARS = 80
_KEY = re.compile(r"(?<![\w-])(?:(?:hf|ghp)_[A-Za-z0-9]{30,}|(?:sk|wb)-[\w-]{20,})")


@dataclass
class Context:
    """A Context has titled sections of text, and notes on what they lack."""

    sections: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, title: str, text: str) -> None:
        text, num_secrets = _KEY.subn("[a key]", text)
        if num_secrets:
            self.notes.append(f"What looks like a key is left out of: {title}.")
        if text.strip():
            self.sections[title] = text.strip("\n")

    def add_cells(self, history: CellHistory, given: str) -> None:
        for number in _numbers(given):
            cell, is_whole = history.find(number)
            self.add(f"Cell {number}", cell.source)
            self.add(f"Output of cell {number}", cell.output)
            if not is_whole:
                self.notes.append(
                    f"Of cell {number}'s output only its result is known: it ran before %load_ext, "
                    f"or in a terminal."
                )
            if cell.num_dropped:
                self.notes.append(f"Only the start and the end of cell {number}'s output were kept.")

    def fitted(self, deployment: Deployment, prepare: Callable[[str], PreparedRequest]) -> str:
        """Show and return the text that precedes the question. Long sections lose their middles."""
        limit = max(map(len, self.sections.values()), default=0)
        while not _fits(deployment, prepare(text := self._text(limit))):
            if (limit := int(0.8 * limit)) < _LEAST_CHARS:
                raise ContextLengthError(
                    f"Even cut short, this does not fit the context of {deployment.name}.",
                    "Name fewer cells, or launch with a larger context.",
                )
        cut = [
            f"{title} ({len(own) - limit:,} of {len(own):,} characters)"
            for title, own in self.sections.items()
            if len(own) > limit
        ]
        notes = [*self.notes, *([f"Cut to fit the context: {', '.join(cut)}."] if cut else [])]
        sent = prepare(text).request
        assert sent.is_chat
        _show_sent(sent.messages[-1].text, list(self.sections), notes)
        return text

    def _text(self, limit: int) -> str:
        parts = []
        for title, text in self.sections.items():
            if len(text) > limit:
                gap = f"[… {len(text) - limit:,} characters left out …]"
                text = f"{text[: limit // 2]}\n{gap}\n{text[-limit // 2 :]}"
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            parts.append(f"{title}:\n{fence}\n{text}\n{fence}\n\n")
        return "".join(parts).encode(errors="replace").decode()


def _numbers(given: str) -> list[int]:
    numbers: dict[int, None] = {}
    for part in given.split(","):
        found = re.fullmatch(r"\s*([0-9]+)\s*(?:[-\u2013]\s*([0-9]+)\s*)?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span[: _MAX_CELLS + 1]) <= _MAX_CELLS:
            raise InputError(f"--cells takes the numbers of cells, such as 3,5-7, not {given!r}.")
        numbers |= dict.fromkeys(span)
    return list(numbers)


def _fits(deployment: Deployment, prepared: PreparedRequest) -> bool:
    request, context = prepared.request, (deployment.info and deployment.info.context) or _UNKNOWN_CONTEXT
    room = context - min(request.sampling.max_tokens or min(_REPLY_TOKENS, context // 4), context // 2)
    if deployment.has_steps:
        return request.num_chars < 16 * context and len(tokenize(deployment, [request])[0]) <= room
    return request.num_chars / _CHARS_PER_TOKEN <= room


def _show_sent(text: str, titles: list[str], notes: list[str]) -> None:
    listed = ", ".join(title[0].lower() + title[1:] for title in titles)
    summary = f'<summary><b>Sent</b> <span class="wb-muted">{escape(listed)}</span></summary>'
    html = f'<details class="wb-fold">{summary}<pre>{escape(text)}</pre></details>{notes_html(notes)}'
    show_bundle(bundle(printable("\n".join([f"Sent: {listed}", *notes])), html, "prose"))
