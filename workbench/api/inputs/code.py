"""Find the code in a prompt. Its braces are its own, and must not be filled from the notebook."""

import re
from bisect import bisect_right

_FENCE = r"^[ \t>*-]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t>]*(?P=fence)[`~]*[ \t\r]*$|\Z)"
_DELIMITED = r"(?P<prose>```[^\n`\"']+```)"  # on one line, people set a text off with it
_LATE_FENCE = r"```[\w+#-]*[ \t\r]*\n(?s:.*?)(?:```|\Z)"  # it opens at the end of a sentence
_LONG_STRING = r'"""(?s:.*?)(?:"""|\Z)' + r"|'''(?s:.*?)(?:'''|\Z)"
_SHORT_STRING = "|".join(rf"{q}(?:\\.|\{{[^{{}}\n]*\}}|[^{q}\\\n])*+{q}" for q in "\"'")
_STRING = f"(?:{_LONG_STRING}|{_SHORT_STRING})"
# With a dollar sign it is C#'s. An apostrophe after t is French, and f'( is a derivative.
_F_STRING = rf"""(?<![\w'"\\-])(?:(?i:r?f|fr)(?!'\()|t(?=")|@?\$@?){_STRING}"""
_FORMATTED = rf"""(?<!\w)(?:{_SHORT_STRING}|\"{{3}}[^"]*+\"{{3}}|'{{3}}[^']*+'{{3}})\s*\)?\s*\.format"""
_ARGUMENT = rf"(?<=[\w!])\({_STRING}"
_LATEX = r"\\[a-zA-Z]{2,}(?:\{[^{}\n]*\})+|\^\{[^{}\n]*\}"
_CODE = re.compile(
    "|".join((_FENCE, _DELIMITED, _LATE_FENCE, _F_STRING, _FORMATTED, _ARGUMENT, _LATEX)), re.MULTILINE
)
_REST_OF_LINE = re.compile(r"[ \t\r]*$", re.MULTILINE)


class Code:
    """Code knows where a text has fences, f-strings, format strings and LaTeX commands."""

    def __init__(self, text: str) -> None:
        self._spans = [match.span() for match in _CODE.finditer(text) if not match["prose"]]

    def owns(self, braces: re.Match[str]) -> bool:
        """Return whether braces belong to the code. Those that are alone on their line never do."""
        at = bisect_right(self._spans, braces.start(), key=lambda span: span[0]) - 1
        return at >= 0 and braces.start() < self._spans[at][1] and not is_alone(braces)


def is_alone(braces: re.Match[str]) -> bool:
    """Return whether there is only white space beside a match on its line."""
    text, start = braces.string, braces.start()
    while start and text[start - 1] in " \t":
        start -= 1
    return text[start - 1 : start] in ("", "\n") and bool(_REST_OF_LINE.match(text, braces.end()))
