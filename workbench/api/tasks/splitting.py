"""Cut long texts into chunks that a model's tokenizer keeps within a limit."""

import re
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from workbench.api.deployment import Deployment
from workbench.api.inputs.prompts import to_texts
from workbench.api.tasks.pooling import rows_in
from workbench.api.tasks.scoring import run_each, tokenize
from workbench.types.checking import check_options
from workbench.types.errors import InputError
from workbench.types.options import SplitOptions
from workbench.types.requests import CompletionRequest, PoolRequest, Request

if TYPE_CHECKING:
    import pandas as pd

Chunks = list[tuple[str, int]]

_CHARS_PER_TOKEN = 6  # the first guess, which is mostly too long
_WORD_END = re.compile(r"\s+")
# The best place to cut comes first. A line break within a sentence is only the text's wrapping.
_ENDS = (
    re.compile(r"(?:\r?\n[^\S\n]*){2,}(?<=\n)|\u2029"),
    re.compile(r"""[.!?…\u0964]["'\u201d\u2019»)\]]*\s+|[。\uff01\uff1f][\u201d」』]*\s*"""),
    re.compile(r"\n"),
    _WORD_END,
)


def split(deployment: Deployment, given: object, options: Mapping[str, object]) -> "pd.DataFrame":
    import pandas as pd

    from workbench.api.tasks.table.tables import with_last_level

    sizes, texts = check_options(SplitOptions, options), to_texts(given, "texts")
    if sizes.overlap >= sizes.tokens:
        raise InputError("overlap must be less than tokens.", option="overlap")
    deployment.check_takes_requests()
    chunks: list[Chunks] = [[] for _ in texts]
    working = {at: _cut(text, sizes, chunks[at]) for at, text in enumerate(texts)}
    asked = {at: next(work) for at, work in working.items()}
    while asked:  # all texts go on together, so that their requests share round trips
        counts, asked = dict(zip(asked, _count(deployment, list(asked.values())), strict=True)), {}
        for at, count in counts.items():
            with suppress(StopIteration):
                asked[at] = working[at].send(count)
    index = given.index if isinstance(given, pd.Series) else pd.RangeIndex(len(texts))
    rows = [chunk for own in chunks for chunk in own]
    frame = pd.DataFrame(rows, columns=["text", "tokens"]).astype({"tokens": "int64"})
    return frame.set_axis(with_last_level(index, list(map(len, chunks)), "chunk"))


def _count(deployment: Deployment, texts: list[str]) -> list[int]:
    if deployment.generates:
        requests: list[Request] = [
            CompletionRequest(prompt=text, add_special_tokens=False, plain_spans=((0, len(text)),))
            for text in texts
        ]
        return list(map(len, tokenize(deployment, requests)))
    if not deployment.has_steps:
        raise InputError(
            f"The server of {deployment.name} cannot count tokens.", "Split with a launched model."
        )
    query = "" if deployment.info and deployment.info.task == "rerank" else None
    request = PoolRequest(texts=texts, query=query, truncate=False, generate=False)
    [rows] = run_each(deployment, [request], lambda events: rows_in(events, deployment, request))
    return list(map(int, rows[:, 0]))


def _cut(text: str, sizes: SplitOptions, chunks: Chunks) -> Generator[str, int, None]:
    """Add a text's chunks. This yields texts, and is sent their numbers of tokens."""
    start = done = 0
    while done < len(text) or not chunks:
        if chunk := (yield from _next_chunk(text, start, done, sizes.tokens)):
            done, count = chunk
            chunks.append((text[start:done], count))
            start = yield from _overlap_start(text, start, done, sizes.overlap)
        elif start < done:  # the overlap leaves no room for new text
            start = done
        else:
            raise InputError(
                f"{text[done : done + 1]!r} alone has more than {sizes.tokens} tokens.", option="tokens"
            )


def _next_chunk(
    text: str, start: int, done: int, num_tokens: int
) -> Generator[str, int, tuple[int, int] | None]:
    """Return the end and the tokens of a chunk from `start` that gets beyond `done`, if there is one."""
    limit = yield from _furthest_end(text, start, num_tokens)
    while limit > done or limit == len(text):
        end = limit if limit == len(text) else _best_end(text, done, limit)
        if (count := (yield text[start:end])) <= num_tokens:
            return end, count
        limit = end - 1  # a shorter text can have more tokens
    return None


def _furthest_end(text: str, start: int, num_tokens: int) -> Generator[str, int, int]:
    fits, beyond = start, min(len(text), start + _CHARS_PER_TOKEN * num_tokens)
    while (yield text[start:beyond]) <= num_tokens:
        if beyond == len(text):
            return beyond
        fits, beyond = beyond, min(len(text), 2 * beyond - start)
    while beyond - fits > 1:
        middle = (fits + beyond) // 2
        fits, beyond = (middle, beyond) if (yield text[start:middle]) <= num_tokens else (fits, middle)
    return fits


def _best_end(text: str, after: int, limit: int) -> int:
    for pattern in _ENDS:
        ends = [found.end() for found in pattern.finditer(text, after, limit)]
        if ends and text[after : ends[-1]].strip():
            return ends[-1]
    return limit


def _overlap_start(text: str, start: int, end: int, num_tokens: int) -> Generator[str, int, int]:
    """Return the earliest start of a word from which the rest of a chunk has at most so many tokens."""
    if not num_tokens:
        return end
    starts = [found.end() for found in _WORD_END.finditer(text, start + 1, end - 1)] or list(
        range(start + 1, end)
    )
    low, high = 0, len(starts)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if (yield text[starts[middle] : end]) <= num_tokens else (middle + 1, high)
    return [*starts, end][low]
