"""Find the control tokens of a server's model in a text.

A server renders the chat template and tokenizes the result, so "<|im_end|>" in a message would end the turn.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from workbench.engines.text.escaping import any_of

CountTokens = Callable[[str], Awaitable[int | None]]  # None if the server does not say

_MAX_QUESTIONS, _MAX_REMEMBERED = 256, 20_000
# These have no other use. DeepSeek's bars are U+FF5C, and the last three are MiniMax's.
_UNMISTAKABLE = (
    r"<[|\uff5c][^\s<>\[]{1,64}>|<[^\s<>\[]{1,64}[|\uff5c]>|\[\|\w{1,64}\|\]|<(?:start|end)_of_\w+>|<[be]os>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]|\[gMASK\]|\]~!b\[|\]~b\]|\[e~\["
)
_OF_SENTENCEPIECE = ("<s>", "</s>")
_POSSIBLE = re.compile(rf"({_UNMISTAKABLE})|</?[\w:\u2581-]{{1,64}}>|\[/?[A-Z_]{{3,32}}\]")
# Vocabularies have tokens for these too, but as text: tags that a model writes, and Gemma's HTML.
_TEXT = re.compile(
    r"</?(?:think|tools?|tool_\w+|arg_\w+|table|caption|t(?:head|body|foot|[rhd])|h[1-6]|blockquote|strong|em"
    r"|[abiu]|su[bp]|code|html|body|img|span|bbox|ul|li|div|iframe|footer)>|\[/?THINK\]"
)


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken]


def read_control_tokens(folder: str) -> list[str] | None:
    """Return the control tokens of the tokenizer in a folder, or None if it does not list them."""
    with suppress(OSError, msgspec.DecodeError):
        file = msgspec.json.decode(Path(folder, "tokenizer.json").read_bytes(), type=_TokenizerFile)
        return [token.content for token in file.added_tokens if token.special]
    return None


class ControlTokens:
    """ControlTokens finds one model's control tokens in texts.

    Without a list of them, it asks the server whether a text that looks like one is a single token.
    """

    def __init__(self, listed: list[str] | None, count_tokens: CountTokens) -> None:
        self._count_tokens = count_tokens
        self._is_control: dict[str, bool] = {}
        self._listed = None
        if listed is not None:
            self._listed = any_of(spelling for spelling in listed if not _TEXT.fullmatch(spelling))

    async def found_in(self, text: str) -> re.Pattern[str] | None:
        """Return a pattern for the control tokens that a text spells, or None if it has none."""
        if self._listed:
            return self._listed if self._listed.search(text) else None
        matches = {match[0]: bool(match[1]) for match in _POSSIBLE.finditer(text)}
        doubtful = [word for word, is_sure in matches.items() if not (is_sure or _TEXT.fullmatch(word))]
        verdicts = {word: self._is_control[word] for word in doubtful if word in self._is_control}
        asked = [word for word in doubtful if word not in verdicts][:_MAX_QUESTIONS]
        for word, count in zip(asked, await asyncio.gather(*map(self._count_tokens, asked)), strict=True):
            verdicts[word] = word in _OF_SENTENCEPIECE if count is None else count == 1
        if len(self._is_control) < _MAX_REMEMBERED:
            self._is_control |= verdicts
        controls = [word for word, is_sure in matches.items() if is_sure]
        controls += [word for word in doubtful if verdicts.get(word, True)]
        return any_of(controls) if controls else None


def may_spell_control_token(text: str) -> bool:
    return any(match[1] or match[0] in _OF_SENTENCEPIECE for match in _POSSIBLE.finditer(text))
