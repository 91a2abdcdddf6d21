"""Tell whether an attached server still has the weights that it had. No server says which those are."""

from collections.abc import Callable

from workbench.api.deployment import Deployment
from workbench.api.stream import Stream
from workbench.api.tasks.table.row_result import RowResult
from workbench.types.errors import InputError

Probe = list[list[tuple[str, float]]]  # for each prompt, the pieces of the reply and their log-probabilities

_PROMPTS = ("Write an unusual sentence.", "Das Wetter, 7 x 13 und der Preis von")
_TOLERANCE = 0.05  # of a log-probability; the rest of a batch moves one by less
_NUM_ASKED_AGAIN = 8
_COMPARED_CHARS = 200  # a long answer may drift even on the same weights


def probe(deployment: Deployment) -> Probe:
    """Return the greedy replies to fixed prompts, as far as they come out the same twice."""
    replies = []
    for prompt in _PROMPTS:
        one, other = (_reply(deployment, prompt) for _ in range(2))
        replies.append(one[: _num_alike(one, other)])
    return replies


def is_same_server(then: Probe, now: Probe) -> bool:
    for one, other in zip(then, now, strict=True):
        at = _num_alike(one, other)
        if at < min(len(one), len(other)):
            is_tie = one[at][1] != 0 and abs(one[at][1] - other[at][1]) <= _TOLERANCE and at > 0
            if not is_tie:
                return False
    return True


def gives_again(stored: dict[str, RowResult], ask: Callable[[list[str]], dict[str, RowResult]]) -> bool:
    """Ask some stored rows again, and return whether their answers are the same.

    A row on which the server disagrees with itself shows nothing.
    """
    by_answer = list(
        {result.text: key for key, result in stored.items()}.values()
    )  # so that rare ones are in
    keys = list(dict.fromkeys([*by_answer[:: max(1, len(by_answer) // _NUM_ASKED_AGAIN)], *stored]))
    first = ask(keys[:_NUM_ASKED_AGAIN])
    differing = [key for key, result in first.items() if not _is_alike(result, stored[key])]
    second = ask(differing) if differing else {}
    return not any(key not in second or _is_alike(first[key], second[key]) for key in differing)


def _is_alike(one: RowResult, other: RowResult) -> bool:
    if one.probabilities and other.probabilities:
        return all(
            abs(a - b) <= _TOLERANCE for a, b in zip(one.probabilities, other.probabilities, strict=True)
        )
    return (one.text or "")[:_COMPARED_CHARS] == (other.text or "")[:_COMPARED_CHARS]


def _num_alike(one: list[tuple[str, float]], other: list[tuple[str, float]]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    unlike = (at for at, (a, b) in pairs if a[0] != b[0] or abs(a[1] - b[1]) > _TOLERANCE)
    return next(unlike, min(len(one), len(other)))


def _reply(deployment: Deployment, prompt: str) -> list[tuple[str, float]]:
    send = deployment.chat if deployment.can_chat else deployment.complete
    options = {"temperature": 0, "max_tokens": 16}
    try:
        reply = Stream(send(prompt, options | {"logprobs": True}, origin="trial")).reply
    except InputError:
        reply = Stream(send(prompt, options, origin="trial")).reply
    scored = [(token, logprob) for token, logprob in reply.tokens[["token", "logprob"]].dropna().to_numpy()]
    return scored or [(word, 0.0) for word in f"{reply.reasoning} {reply.text}".split()]
