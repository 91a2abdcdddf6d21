"""EvaluationPanel is how a notebook shows an evaluation."""

import json
from collections import Counter
from typing import Any

from msgspec.structs import replace

from workbench.api.stream import EventStream
from workbench.api.tasks.answer_start import only_tokenizing
from workbench.api.tasks.branches import Branch
from workbench.evaluation.gold import folded
from workbench.evaluation.judging import Judged
from workbench.render.evaluation import ScoreRow, evaluation_card, scores_html
from workbench.render.page import Bundle, stylesheet
from workbench.types.errors import WorkbenchError
from workbench.types.events import Echo
from workbench.widgets import assets
from workbench.widgets.branch_set import BranchSet
from workbench.widgets.panel import Panel
from workbench.widgets.updates import PanelState

_PAGE_ROWS = 8
_MAX_CLASSES = 12
_CELL_CHARS = 300
_ALTERNATIVES = 5
_OTHER, _FAILED = "(other)", "(failed)"


class EvaluationPanel(Panel):
    """An EvaluationPanel lists one variant's mistakes, or the rows on which it differs from another."""

    _esm = assets.script("evaluation.js")
    _css = assets.styles("inspector.css", "evaluation.css") + stylesheet("evaluation")

    def __init__(
        self, judged: list[Judged], best: int, scores: list[ScoreRow], conclusion: str, notes: list[str]
    ) -> None:
        self._judged, self._saved = judged, evaluation_card(scores, conclusion, notes)
        labels = [own.variant.label for own in judged]
        self._head = {
            "status": "",
            "scores": scores_html(scores),
            "conclusion": conclusion,
            "notes": notes,
            "variants": labels,
        }
        self._branches = BranchSet()
        self._opened: PanelState | None = None
        self._prompt: EventStream | None = None
        self._list(best, None, None)
        super().__init__()

    def close(self) -> None:
        if hasattr(self, "_branches"):
            self._branches.cancel()
        super().close()

    def _static(self) -> Bundle:
        return self._saved

    def _handle(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "list", "variant": int(variant), "other": int() | None as other, "cell": cell}:
                self._list(variant, None if other == variant else other, cell)
            case {"do": "page", "by": int(step)} if 0 <= self._first + step * _PAGE_ROWS < len(self._rows):
                self._first += step * _PAGE_ROWS
            case {"do": "open", "row": int(row), "variant": int(variant)}:
                self._open(row, variant)
            case _:
                self._branches.handle(command)
                super()._handle(command)

    def _list(self, variant: int, other: int | None, cell: list[int] | None) -> None:
        judged = self._judged[variant]
        classes, places = _confusion(judged)
        counts = Counter(places)
        columns = [
            at for at in range(len(classes) + 2) if at < len(classes) or any(own == at for _, own in counts)
        ]
        matrix = {
            "classes": [*classes, _OTHER, _FAILED],
            "columns": columns,
            "counts": [[counts[gold, at] for at in columns] for gold in range(len(classes))],
        }
        everything = range(len(judged.rows))
        if cell:
            self._rows = [row for row in everything if list(places[row]) == cell]
        elif other is not None:
            self._rows = [
                row for row in everything if _answer(judged, row) != _answer(self._judged[other], row)
            ]
        else:
            top = max(1, judged.scores.max())
            self._rows = sorted(
                (row for row in everything if judged.scores[row] < top), key=judged.scores.__getitem__
            )
        if (parts_at := judged.parts_at) and not cell:
            self._rows.sort(key=lambda row: (parts_at[row] is None, parts_at[row] or 0))
        self._listed = {
            "variant": variant,
            "other": other,
            "cell": cell,
            "matrix": matrix if classes else None,
        }
        self._shown, self._first, self._opened = [variant, *([] if other is None else [other])], 0, None

    def _open(self, row: int, variant: int) -> None:
        """Show a row's prompt, and ask it again for its tokens' alternatives."""
        judged = self._judged[variant]
        job, deployment = judged.variant.job, judged.variant.deployment
        self._branches.cancel()
        self._prompt, self._branches.shown = None, None
        self._opened = {"row": row, "variant": variant, "prompt": "", "error": judged.errors[row] or ""}
        try:
            request = job._request_of(judged.rows[row])
            messages = (
                [f"{own.role}: {own.text}" for own in request.messages]
                if request.is_chat
                else [str(request.prompt)]
            )
            self._opened["prompt"] = "\n\n".join(messages)
            request = replace(request, priority=0, sampling=replace(request.sampling, logprobs=_ALTERNATIVES))
            self._prompt = deployment.submit(only_tokenizing(request))
        except WorkbenchError as error:
            self._opened["error"] = str(error)
            return
        self._branches.add(Branch.generating(deployment, request), {"prompt": str(row), "score": ""})

    def _build(self) -> PanelState:
        events = self._prompt.read(0, 0) if self._prompt else []
        exact = next(
            (
                {"prompt": event.text, "isExact": True}
                for event in events
                if isinstance(event, Echo) and event.text
            ),
            {},
        )
        page = self._rows[self._first : self._first + _PAGE_ROWS]
        return {
            **self._head,
            **self._listed,
            **self._branches.state(),
            "rows": list(map(self._row, page)),
            "first": self._first,
            "numRows": len(self._rows),
            "isByReference": self._judged[0].parts_at is not None,
            "opened": self._opened and self._opened | exact,
        }

    def _row(self, row: int) -> PanelState:
        judged = self._judged[self._shown[0]]
        prompts = judged.variant.job._prompts
        answers = [
            [at, _answer(self._judged[at], row)[:_CELL_CHARS], bool(self._judged[at].scores[row] >= 1)]
            for at in self._shown
        ]
        return {
            "row": row,
            "input": _text(prompts.excerpt(judged.rows[row])),
            "gold": _text(judged.golds[row])[:_CELL_CHARS],
            "answers": answers,
        }


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _answer(judged: Judged, row: int) -> str:
    return _FAILED if judged.errors[row] else _text(judged.answers[row])


def _confusion(judged: Judged) -> tuple[list[str], list[tuple[int, int]]]:
    """Return the classes, if there are few, and each row's place: its gold class and that of its answer."""
    labels = [*judged.variant.task.choices, *(gold for gold, _ in judged.labels)]
    spellings = {repr(folded(label)): _text(label) for label in reversed(labels)}
    if not judged.labels or len(spellings) > _MAX_CLASSES:
        return [], []
    keys = list(dict.fromkeys(repr(folded(label)) for label in labels))
    place = {key: at for at, key in enumerate(keys)}
    return [spellings[key] for key in keys], [
        (place[repr(folded(gold))], len(keys) + 1 if error else place.get(repr(folded(answer)), len(keys)))
        for (gold, answer), error in zip(judged.labels, judged.errors, strict=True)
    ]
