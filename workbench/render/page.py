"""The frame that every piece of cell output shares."""

import sys
from functools import cache
from importlib.resources import files

Bundle = dict[str, str]

# JupyterLab would typeset whatever stands between two dollar signs.
ROOT_CLASSES = "wb tex2jax_ignore mathjax_ignore"


@cache
def stylesheet(*names: str) -> str:
    sheets = (files(__package__).joinpath(f"{name}.css").read_text("utf-8") for name in ("base", *names))
    return " ".join("".join(sheets).split())


def bundle(text: str, html: str, *styles: str, classes: str = "") -> Bundle:
    """Output that needs no script, no widget and no kernel."""
    framed = f'<div class="{ROOT_CLASSES} {classes}"><style>{stylesheet(*styles)}</style>{html}</div>'
    return {"text/plain": text, "text/html": framed}


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def printable(text: str) -> str:
    """For a terminal, which would obey control characters."""
    return "".join(
        c if (c >= " " and not "\x7f" <= c <= "\x9f") or c in "\n\t" else repr(c)[1:-1] for c in text
    )
