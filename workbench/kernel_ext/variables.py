"""Fill {name} and {name.attribute} from the notebook. Nothing is evaluated."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import reduce

from workbench.types.errors import InputError

NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{NAME}\}})\}}|\{{({NAME})\}}")


def fill(text: str, variables: Mapping[str, object], warn: Callable[[str], None]) -> str:
    """Substitute variables in `text`. `{{name}}` gives `{name}`; an unknown name stays, with a warning."""
    unknown: dict[str, None] = {}

    def substitute(match: re.Match[str]) -> str:
        if literal := match[1]:
            return literal
        if (found := text_of(variables, match[2])) is None:
            unknown[match[0]] = None
        return match[0] if found is None else found

    filled = _PLACEHOLDER.sub(substitute, text)
    if unknown:
        first = next(iter(unknown))
        warn(f"Unknown, so left as typed: {', '.join(unknown)}. Write {{{first}}} if that is meant.")
    return filled


def text_of(variables: Mapping[str, object], dotted: str) -> str | None:
    """Return the text of a variable or its attribute, or None if there is none."""
    name, *attributes = dotted.split(".")
    try:
        value = reduce(getattr, attributes, variables[name])
    except (KeyError, AttributeError):
        return None
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        raise InputError(f"{{{dotted}}} is an image, which has no text.", f"Show it with: --image {dotted}")
    return _whole_text(value)


def escape(text: str) -> str:
    """Return the text that `fill` turns into `text`."""
    return re.sub(rf"\{{{NAME}\}}", r"{\g<0>}", text)


def _whole_text(value: object) -> str:
    """Return a value's full text. `str` would truncate a long table or array."""
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return str(value.to_csv(index=not isinstance(value.index, pandas.RangeIndex))).removesuffix("\n")
    if (numpy and isinstance(value, numpy.ndarray)) or (pandas and isinstance(value, pandas.Index)):
        return str(value.tolist())
    return str(value)
