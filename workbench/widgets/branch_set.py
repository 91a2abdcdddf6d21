"""A BranchSet holds the token inspector's branches, for any panel that shows one."""

import math
from typing import Any

from workbench.api import running
from workbench.api.tasks.branches import Branch, token_bytes
from workbench.render.labels import short_labels
from workbench.types.errors import InputError
from workbench.types.events import Token
from workbench.types.token_texts import token_texts
from workbench.widgets.updates import PanelState

_PAGE_TOKENS = 32  # only the pages that have changed are sent
_ENDINGS = {"length": "cut off at the token limit", "cancelled": "stopped", "": "still being written"}


class BranchSet:
    """A BranchSet takes the commands of tokens.js, and builds its part of the state."""

    def __init__(self) -> None:
        self.all: list[Branch] = []
        self.forms: list[dict[str, str]] = []  # each branch's prompt and text to score
        self.shown: int | None = None
        self._labels: list[str] = []
        self._pages_of: tuple[object, PanelState] = (None, {})

    @property
    def current(self) -> Branch | None:
        return None if self.shown is None else self.all[self.shown]

    def handle(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "branch", "from": int(index), "position": int(position), "rank": int(rank)}:
                self._branch_off(index, position, rank)
            case {"do": "show", "branch": int(index)} if 0 <= index < len(self.all):
                self.shown = index
            case {"do": "stop"} if self.current:
                self.current.cancel()

    def cancel(self) -> None:
        for branch in self.all:
            branch.cancel()

    def _branch_off(self, index: int, position: int, rank: int) -> None:
        """Show the branch with that alternative. An existing one is reused."""
        parent = self.all[index]
        start = parent.with_alternative(position, rank)
        for known, other in [(index, parent), *enumerate(self.all)]:
            is_usable = other.prefix is parent.prefix and other.ending not in ("error", "cancelled")
            if is_usable and token_bytes(other.tokens[: len(start)]) == token_bytes(start):
                self.shown = known
                return
        if parent.deployment.state == "stopped" and running.named(parent.deployment.name):
            raise InputError("This reply is of an earlier launch of the model.", "Generate it again.")
        self.add(parent.branch_off(start), self.forms[index])

    def add(self, branch: Branch, form: dict[str, str]) -> None:
        self.all.append(branch)
        self.forms.append(form)
        excerpts = short_labels([" ".join((each["score"] or each["prompt"]).split()) for each in self.forms])
        self._labels = [self._label(index, excerpt) for index, excerpt in enumerate(excerpts)]
        self.shown = len(self.all) - 1

    def state(self) -> PanelState:
        branch = self.current
        ending, tokens = (branch.ending, list(branch.tokens)) if branch else ("", [])
        if (key := (branch, len(tokens))) != self._pages_of[0]:
            views = [_view(token, text) for token, text in zip(tokens, texts_of(tokens), strict=True)]
            starts = range(0, len(views), _PAGE_TOKENS)
            pages: PanelState = {
                f"page:{page}": views[at : at + _PAGE_TOKENS] for page, at in enumerate(starts)
            }
            self._pages_of = key, pages | {"numPages": len(starts)}
        return self._pages_of[1] | {
            "shown": self.shown,
            "form": None if self.shown is None else self.forms[self.shown],
            "branches": self._labels,
            "forks": _forks(branch),
            "busy": branch is not None and not ending,
            "footer": footer_of(branch) if branch else "",
            "error": branch.error if branch else "",
        }

    def _label(self, index: int, excerpt: str) -> str:
        branch, form = self.all[index], self.forms[index]
        if branch.parent and branch.fork is not None:
            parent = self.all.index(branch.parent) + 1
            word = _visible_text(branch.tokens[branch.fork])
            return f"“{word.lstrip('·') or word}” at token {branch.fork + 1}, off {parent}"
        return f"Score of {excerpt}" if form["score"] else excerpt


def texts_of(tokens: list[Token]) -> list[str]:
    return token_texts(token.utf8 for token in tokens)


def _visible_text(token: Token) -> str:
    """Return a token's text with its whitespace made visible."""
    text = token.utf8.decode(errors="backslashreplace")
    return text.replace(" ", "·").replace("\n", "↵").replace("\t", "⇥") or "(empty)"


def _view(token: Token, text: str) -> dict[str, Any]:
    def probability(of: Token) -> float | None:
        return None if of.logprob is None else float(f"{math.exp(min(0, of.logprob)):.4g}")

    others = [
        (_visible_text(other), probability(other), other.utf8 == token.utf8) for other in token.alternatives
    ]
    return {
        "text": text,
        "label": _visible_text(token),
        "p": probability(token),
        "others": others,
        "control": token.is_control,
    }


def _forks(branch: Branch | None) -> list[int]:
    """Return the positions of the tokens that the user picked."""
    forks: list[int] = []
    while branch and branch.fork is not None:
        if not forks or branch.fork < forks[-1]:
            forks.append(branch.fork)
        branch = branch.parent
    return forks


def footer_of(branch: Branch) -> str:
    usage, perplexity, count = branch.usage, branch.perplexity, len(branch.tokens)
    is_reused = branch.parent and usage.prompt_tokens and usage.cached_tokens is not None
    parts = (
        branch.deployment.name,
        f"{count:,} token{'' if count == 1 else 's'}",
        "" if math.isnan(perplexity) else f"perplexity {perplexity:,.2f}",
        f"{usage.cached_tokens:,} of the {usage.prompt_tokens:,} up to the branch were cached"
        if is_reused
        else "",
        _ENDINGS.get(branch.ending, ""),
    )
    return " · ".join(filter(None, parts))
