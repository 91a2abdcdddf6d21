"""Parse a typed %llm line, and call its command."""

import keyword
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from workbench.kernel_ext import object_watch
from workbench.kernel_ext.commands import COMMANDS, Command, find_command
from workbench.kernel_ext.flags import Words, in_flag_terms, parse
from workbench.kernel_ext.look_ups import look_up
from workbench.kernel_ext.notebook import Notebook
from workbench.kernel_ext.output import Interrupted, ResultDisplay, note_filled, warn
from workbench.kernel_ext.variables import Variables
from workbench.render.page import in_notebook
from workbench.types.errors import InputError

if TYPE_CHECKING:
    from workbench.api.model import Model


class LlmMagic:
    """LlmMagic implements %llm and %%llm for one IPython shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.result_display, self.notebook = ResultDisplay(shell), Notebook.of(shell)

    def llm(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> object:
        """Launch, chat with, watch and serve language models. `%llm help` lists the commands."""
        self.result_display.reset()
        try:
            name, options = self._read(line, cell, local_ns or {})
        except InputError:
            if cell is None and line.split()[:1] in (["launch"], ["attach"]):
                from workbench.api import running

                running.note_launch(f"that of %llm {line.split()[0]}")
            raise
        command, into = COMMANDS[name], options.pop("into", None)
        object_variables = options.pop("object_variables", None)
        if into is not None and (not into.isidentifier() or keyword.iskeyword(into)):
            raise InputError(f"--into needs the name of a variable, not {into!r}.")
        if into is not None and into == options.get("chat"):
            raise InputError("--into would overwrite the conversation of --chat.", "Give it another name.")
        try:
            result = command.run(**options)
        except InputError as error:
            raise in_flag_terms(error, command.flags) from None
        except KeyboardInterrupt as interrupt:
            if into and isinstance(interrupt, Interrupted):
                self._shell.user_ns[into] = interrupt.partial
            raise Interrupted from None
        if object_variables:
            object_watch.watch(cast("Model", result)._deployment, object_variables, self._shell.user_ns)
        if into:
            self._shell.user_ns[into] = result
        self.result_display.skip(result)
        return result

    # IPython would turn $5 into 5, and evaluate whatever stands in braces.
    llm._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    llm.needs_local_scope = True  # type: ignore[attr-defined]

    def after_cell(self, _result: object = None) -> None:
        self.result_display.reset()
        object_watch.check(self._shell.user_ns)

    def _read(self, line: str, cell: str | None, local_ns: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the command's name and its keyword arguments, with variables filled in."""
        words = Words(line)
        name = "ask" if cell is not None else words.take() or ("panel" if in_notebook() else "help")
        if name == "--help" or words.rest == "--help":
            return "help", {"command": None if name == "--help" else name}
        command = find_command(name)
        own = {key: value for key, value in self._shell.user_ns.items() if not self._is_ipythons(key, value)}
        scope = own if local_ns is self._shell.user_ns else ChainMap(local_ns, own)

        variables = Variables(scope, warn, in_prompts=True)
        is_prompt_line = command.argument == "prompt" and cell is None
        arguments, options = parse(
            words, command.flags, Variables(scope, warn).fill, ends_in_text=is_prompt_line
        )
        if name == "launch" and "object" in options:
            options["object_variables"] = {
                flag: options[flag] for flag in object_watch.FLAGS if flag in options
            }
        options = look_up(command.flags, options, scope)
        if "system" in options:
            _refuse_columns(options["system"], options.get("over"))
            options["system"] = variables.fill(options["system"])
        if "api_key_from" in options:
            if "api_key" in options:
                raise InputError("--api-key-from sets the key a second time.", "Keep one of the two.")
            options["api_key"] = _find_key(options.pop("api_key_from"), scope)
        if is_prompt_line:
            _warn_of_late_flags(words.rest, command)
        if cell is not None:
            if arguments:
                raise InputError(
                    "The first line of %%llm takes only flags.", "Put the prompt on the lines below."
                )
            arguments = [cell.removesuffix("\n")]
        if "over" in options and name == "ask":  # the table's columns come first
            options["look_up"] = variables
        elif command.argument == "prompt":
            arguments = list(map(variables.fill, arguments))
        if name in ("ask", "fix"):  # they show them with their result
            options |= {"filled": variables.filled, "notebook": self.notebook}
        else:
            note_filled(variables.filled)
        return name, _name_argument(name, command, arguments, options) | options

    def _is_ipythons(self, name: str, value: object) -> bool:
        """Return whether IPython defined a name, such as `Out`. The last result, `_`, is the user's."""
        hidden = self._shell.user_ns_hidden
        return name != "_" and name in hidden and hidden[name] is value


def _name_argument(
    name: str, command: Command, arguments: list[str], options: dict[str, Any]
) -> dict[str, Any]:
    """Check the positional argument, and return it as a keyword argument."""
    if "object" in options:
        if arguments:
            raise InputError("A source and --object contradict each other.", "Keep one of the two.")
        return {"source": options.pop("object")}
    if command.needs_argument and not any(argument.strip() for argument in arguments):
        raise InputError(f"%llm {name} needs a {command.argument}.", f"Use it as: {command.usage(name)}")
    if command.argument == "query" and arguments:
        return {"query": " ".join(arguments)}
    num_allowed = int(command.argument is not None and command.argument not in options)
    if len(arguments) > num_allowed:
        raise InputError(
            f"%llm {name} got {len(arguments) - num_allowed} more word(s) than it takes.",
            f"Use it as: {command.usage(name)}, with quotes around a value that has spaces.",
        )
    return {str(command.argument): arguments[0]} if arguments else {}


def _refuse_columns(system: str, table: object) -> None:
    """Refuse a column in the system prompt, before a variable of that name can take its place."""
    if table is not None:
        from workbench.api.tasks.table.prompts import refuse_columns_in

        refuse_columns_in(system, table)


def _find_key(variable: str, scope: Mapping[str, object]) -> object:
    """Read an API key from a variable. The error does not repeat the name, which may be the key itself."""
    if key := scope.get(variable) or os.environ.get(variable):
        return key
    raise InputError(
        "--api-key-from names no variable of the notebook or the environment that holds a key.",
        "Give the variable's name, never the key: a cell's text is saved.",
    )


def _warn_of_late_flags(prompt: str, command: Command) -> None:
    spellings = {each for flag in command.flags for each in flag.spellings}
    if late := [word for word in re.findall(r"(?<=\s)--[a-z-]+", prompt) if word in spellings]:
        warn(f"{late[0]} is part of the prompt here. Flags go before it.")
