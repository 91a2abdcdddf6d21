"""Fill {name} and {name.attribute} from the notebook. Nothing is evaluated."""

import re
import sys
from collections.abc import Callable, Mapping

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def fill(text: str, variables: Mapping[str, object], warn: Callable[[str], None]) -> str:
    unknown: dict[str, None] = {}

    def substitute(match: re.Match[str]) -> str:
        if literal := match[1]:
            return literal
        name, *attributes = match[2].split(".")
        try:
            value = variables[name]
            for attribute in attributes:
                value = getattr(value, attribute)
        except (KeyError, AttributeError):
            unknown[match[0]] = None
            return match[0]
        return _whole_text(value)

    filled = _PLACEHOLDER.sub(substitute, text)
    if unknown:
        first = next(iter(unknown))
        warn(f"Unknown, so left as typed: {', '.join(unknown)}. Write {{{first}}} if that is meant.")
    return filled


def _whole_text(value: object) -> str:
    """`str` would cut a long table or array short."""
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return str(value.to_csv(index=not isinstance(value.index, pandas.RangeIndex))).removesuffix("\n")
    if (numpy and isinstance(value, numpy.ndarray)) or (pandas and isinstance(value, pandas.Index)):
        return str(value.tolist())
    return str(value)
