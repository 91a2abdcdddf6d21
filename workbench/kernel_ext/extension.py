"""Handle %load_ext and %unload_ext. Models and the endpoint live in the API, so a reload keeps them."""

from contextlib import suppress
from typing import Any

from workbench.kernel_ext import completion, syntax
from workbench.kernel_ext.magic import LlmMagic
from workbench.kernel_ext.output import warn


def _hooks(shell: Any) -> list[tuple[list[Any], object]]:
    """Return each of IPython's hook lists that we extend, with our entry for it."""
    manager = shell.input_transformer_manager
    return [
        (manager.token_transformers, syntax.LlmLine),
        (manager.cleanup_transforms, syntax.llm_cell),
        (shell.Completer.magic_arg_matchers, completion.match),
    ]


def load(shell: Any) -> None:
    unload(shell)
    if other := shell.find_line_magic("llm") or shell.find_cell_magic("llm"):
        warn(f"%llm belonged to {other.__module__}. It is Workbench's now.")
    magic = LlmMagic(shell)
    shell.register_magic_function(magic.llm, "line_cell", "llm")
    shell.events.register("post_run_cell", magic.after_cell)
    magic.notebook.history.start()
    for hooks, hook in _hooks(shell):
        hooks.insert(0, hook)
    syntax.rescue_questions(shell, magic.llm)


def unload(shell: Any) -> None:
    for hooks, hook in _hooks(shell):
        with suppress(ValueError):
            hooks.remove(hook)
    magic = getattr(shell.find_line_magic("llm"), "__self__", None)
    if isinstance(magic, LlmMagic):
        shell.events.unregister("post_run_cell", magic.after_cell)
        magic.notebook.history.stop()
        for kind in ("line", "cell"):
            shell.magics_manager.magics[kind].pop("llm", None)
