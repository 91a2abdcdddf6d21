"""Find the code in a prompt. Its braces are its own, and must not be filled from the notebook."""

import re
from bisect import bisect_right

_FENCE = r"^[ \t>]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t>]*(?P=fence)[`~]*[ \t\r]*$|\Z)"
_LATE_FENCE = r"```[\w+#-]*[ \t\r]*\n(?s:.*?)```"  # it opens at the end of a sentence
_QUOTED = r"""(?:(?P<{0}>\"{{3}}|'{{3}})(?s:.*?)(?:(?P={0})|\Z)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_F_STRING = r"""(?<![\w'"\\-])(?:(?i:r?[ft]|[ft]r)|@?\$@?)""" + _QUOTED.format("f")  # with $, it is C#'s
_FORMATTED = r"""(?:"[^"\n]*"|'[^'\n]*')\.format(?:_map)?\("""
_LATEX = r"\\[a-zA-Z]{2,}(?:\{[^{}\n]*\})+|\^\{[^{}\n]*\}"
_CODE = re.compile("|".join((_FENCE, _LATE_FENCE, _F_STRING, _FORMATTED, _LATEX)), re.MULTILINE)


class Code:
    """Code knows where a text has fences, f-strings, format strings and LaTeX commands."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans = [match.span() for match in _CODE.finditer(text)]

    def owns(self, braces: re.Match[str]) -> bool:
        """Return whether braces belong to the code. Those that are alone on their line never do."""
        start, end = braces.span()
        at = bisect_right(self._spans, start, key=lambda span: span[0]) - 1
        if at < 0 or self._spans[at][1] <= start:
            return False
        line_end = self._text.find("\n", end)
        line = self._text[self._text.rfind("\n", 0, start) + 1 : None if line_end < 0 else line_end]
        return line.strip() != braces[0]
