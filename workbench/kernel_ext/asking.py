"""These commands take a prompt: for one reply, for several side by side, or for each row of a table."""

from collections.abc import Collection
from typing import Any

import workbench
from workbench.kernel_ext.notebook import Notebook
from workbench.kernel_ext.output import Interrupted, note_filled, show
from workbench.render.page import in_notebook, printable
from workbench.types.checking import describe
from workbench.types.errors import InputError
from workbench.types.options import MapOptions


def ask(
    notebook: Notebook,
    prompt: str,
    model: str | None = None,
    system: str | None = None,
    filled: Collection[str] = (),
    **options: Any,
) -> object:
    """Run `%llm ask` or `%%llm`. Its flags may turn it into a comparison or a table job.

    `filled` names the variables that have gone into the prompt.
    """
    if (own := options.keys() & {"chat", "cells"}) and (
        several := options.keys() & {"over", "compare", "vary"}
    ):
        raise InputError(
            f"--{min(own)} is for one reply, and --{min(several)} gives several.", "Keep one of the two."
        )
    if "over" in options:
        return _over(prompt, model, filled, system=system, **options)
    if name := min(options.keys() & {*describe(MapOptions), "background"}, default=None):
        raise InputError(f"--{name} is for a table.", "Name one with --over, or leave it out.")
    if options.keys() & {"compare", "vary", "in_turn"}:
        if model and "compare" in options:
            raise InputError("--model and --compare contradict each other.", "Keep one of the two.")
        note_filled(filled)
        return compare(prompt, options.pop("compare", model), system=system, **options)
    from workbench.kernel_ext.context import Context
    from workbench.kernel_ext.replying import reply_in_cell

    return reply_in_cell(notebook, prompt, Context(), filled, model=model, system=system, **options)


def fix(notebook: Notebook, prompt: str = "", filled: Collection[str] = (), **options: Any) -> object:
    """Run `%llm fix`. A prompt adds to the usual question."""
    from workbench.kernel_ext import last_error
    from workbench.kernel_ext.context import Context
    from workbench.kernel_ext.replying import reply_in_cell

    if notebook.history.last_error is None:
        raise InputError(
            "No cell has failed, so there is nothing to fix.",
            "To ask about a cell, use %llm ask --cells NUMBER.",
        )
    last_error.add_error(context := Context(), *notebook.history.last_error, notebook.namespace)
    return reply_in_cell(
        notebook, f"{last_error.QUESTION} {prompt}".strip(), context, filled, can_copy_code=True, **options
    )


def evaluate(over: object = None, requests: object = None, **options: Any) -> object:
    if (over is None) == (requests is None):
        raise InputError(
            "%llm evaluate needs either --over or --requests.", "%llm help evaluate lists its flags."
        )
    return show(workbench.evaluate(requests if over is None else over, **options))


def compare(
    prompt: str, models: object = None, vary: object = None, in_turn: bool = False, **options: Any
) -> object:
    from workbench.api.commands.compare import Comparison

    comparison = Comparison(prompt, models, vary, options)
    try:
        comparison.run(in_turn=in_turn)
    except KeyboardInterrupt:
        raise Interrupted(comparison.frame) from None
    if not in_notebook():
        print(printable(comparison.bundle()["text/plain"]))
    return comparison.frame


def _over(
    template: str,
    model_name: str | None,
    filled: Collection[str],
    over: object,
    look_up: Any,
    background: bool = False,
    **options: Any,
) -> object:
    """Run `%llm ask --over`, which maps the template over a table."""
    from workbench.api import running
    from workbench.api.tasks.table.prompts import Prompts

    model = running.find_model(
        model_name, "media" if Prompts(over, template, options, look_up).has_media else "generate"
    )
    look_up.warn_of_unfilled()
    note_filled(filled)
    if background:
        return show(model._new_map(over, template, options, look_up)._run_in_background())
    job = model._new_map(over, template, options, look_up)
    try:
        return show(job._run_in_view())
    except KeyboardInterrupt:
        raise Interrupted(job.frame) from None
