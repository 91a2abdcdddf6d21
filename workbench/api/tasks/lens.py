"""A Lens reads what each layer predicts along a branch, and what each head attends to."""

from typing import NamedTuple

from workbench.api.deployment import Deployment
from workbench.api.records.captures import Values, captured_in
from workbench.api.stream import raise_unless_finished
from workbench.api.tasks.answer_start import echo_in, only_tokenizing
from workbench.api.tasks.branches import ORIGIN, Branch
from workbench.api.tasks.scoring import run_all, run_each, steering_after, tokenize
from workbench.engines.internals import internals_of
from workbench.types.errors import InputError
from workbench.types.events import Event
from workbench.types.internals import LENS, LENS_TOKENS, PATTERN, Capture, Internals
from workbench.types.requests import CompletionRequest

_ALL_HEADS_BYTES = 2**26  # up to this size, a layer's heads are read together


class Prediction(NamedTuple):
    """A Prediction is what one layer makes of one token."""

    likeliest: list[tuple[str, float]]
    of_next: float  # the probability of the token that does follow


def check_has_lens(deployment: Deployment) -> Internals:
    deployment.check_takes_requests()
    assert deployment.info
    internals = internals_of(deployment.info, "lens")
    if f"{LENS}.0" not in internals.points:
        raise InputError(
            f"The last norm of {deployment.name} is of an unknown kind, so it has no lens.", option="lens"
        )
    return internals


class Lens:
    """A Lens covers the prompt and the tokens of a branch that has ended. Its methods wait for the engine."""

    def __init__(self, branch: Branch) -> None:
        assert branch.prefix
        self._deployment, self._prefix = branch.deployment, branch.prefix
        self.internals = check_has_lens(branch.deployment)
        [head] = tokenize(self._deployment, [branch.prefix])
        self.num_prompt_tokens, self.token_ids = len(head), head + [token.id or 0 for token in branch.tokens]
        self._texts: dict[int, str] = {}
        self._pattern: tuple[object, Values] | None = None
        self.texts = self._spell(self.token_ids)

    @property
    def attending_layers(self) -> list[int]:
        layers = range(0 if self._prefix.media else self.internals.num_layers)
        return [layer for layer in layers if f"{PATTERN}.{layer}" in self.internals.points]

    def predictions(self, positions: range) -> list[list[Prediction]]:
        """Return each layer's predictions after these tokens. Those before them come from the cache."""
        points = tuple(f"{LENS}.{layer}" for layer in range(self.internals.num_layers))
        end = len(self.token_ids) if self._prefix.media else positions.stop + 1  # an image cannot be cut
        found = self._capture(Capture(points, positions.start), end)
        tables = [found[point][: len(positions)].tolist() for point in points]
        self._spell([int(own) for table in tables for row in table for own in row[:LENS_TOKENS]])
        return [
            [
                Prediction(
                    [(self._texts[int(row[at])], row[LENS_TOKENS + at]) for at in range(LENS_TOKENS)], row[-1]
                )
                for row in table
            ]
            for table in tables
        ]

    def attention(self, layer: int, head: int, position: int) -> list[float]:
        """Return the weight that one head gives each token, at one position."""
        is_small = 4 * self.internals.num_heads * len(self.token_ids) ** 2 <= _ALL_HEADS_BYTES
        capture = Capture((f"{PATTERN}.{layer}",), head=None if is_small else head)
        if not (self._pattern and self._pattern[0] == capture):
            self._pattern = capture, self._capture(capture, len(self.token_ids))[capture.points[0]]
        return list(self._pattern[1][head if is_small else 0, position, : position + 1].tolist())

    def _capture(self, capture: Capture, end: int) -> dict[str, Values]:
        request = CompletionRequest(
            prompt=self.token_ids[:end],
            origin=ORIGIN,
            generate=False,
            capture=capture,
            media_chat=self._prefix.media_chat,
            steering=steering_after(self._prefix, self.num_prompt_tokens),
        )
        return run_each(self._deployment, [request], _values_in)[0]

    def _spell(self, token_ids: list[int]) -> list[str]:
        new = list(set(token_ids) - self._texts.keys())
        requests = [only_tokenizing(CompletionRequest(prompt=[token_id])) for token_id in new]
        self._texts |= {
            own: echo_in(events).text
            for own, events in zip(new, run_all(self._deployment, requests), strict=True)
        }
        return [self._texts[token_id] for token_id in token_ids]


def _values_in(events: list[Event]) -> dict[str, Values]:
    raise_unless_finished(events[-1])
    return captured_in(events)
