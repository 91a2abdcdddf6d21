"""Keep a control token's spelling from becoming that token, where a whole text is tokenized in one piece.

A zero-width space after its first character does that, and a model reads past it.
"""

import re
from collections.abc import Iterable

from workbench.types.requests import CompletionRequest


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in spellings if text[1:].strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escaped(text: str, controls: re.Pattern[str]) -> str:
    return controls.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


def with_escaped_spans(request: CompletionRequest, controls: re.Pattern[str]) -> str:
    """Return a completion's text, with the control tokens escaped in its spans of plain text."""
    prompt, pieces, at = str(request.prompt), [], 0
    for start, end in request.plain_spans:
        pieces += [prompt[at:start], escaped(prompt[start:end], controls)]
        at = end
    return "".join([*pieces, prompt[at:]])
