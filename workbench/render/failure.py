"""Show an engine's log, folded, below the error that ended a cell."""

import sys
from html import escape
from typing import Any

from workbench.render.page import bundle, in_notebook, printable
from workbench.types.errors import WorkbenchError


def fold_logs_below_errors() -> None:
    """Register the hook that shows the log. It is an output of its own, since a traceback holds only text."""
    if in_notebook():
        sys.modules["IPython"].get_ipython().events.register("post_run_cell", _show_log)  # at most once


def _show_log(result: Any) -> None:
    from IPython.display import display

    error = result.error_in_exec if result else None
    if isinstance(error, WorkbenchError) and error._log:
        html = (
            '<details class="wb-folded-log"><summary>The end of the log</summary>'
            f'<div class="wb-snippet"><div>{escape(printable(error._log))}</div></div></details>'
        )
        display(bundle("%llm logs shows the log.", html, "card"), raw=True)
