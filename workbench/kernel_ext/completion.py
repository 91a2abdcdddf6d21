"""Complete subcommands, flags and model names when the user presses Tab."""

import re
from pathlib import Path
from typing import Any

import workbench
from workbench.kernel_ext.commands import COMMANDS, Command

LINE = re.compile(r"\s*(?:[\w.]+\s*=\s*)?(%%?)llm\s(.*)")


def complete(_shell: object, event: Any) -> list[str]:
    """Complete a %llm line. This is IPython's hook `complete_command`, for lines that match `LINE`."""
    line = LINE.fullmatch(event.text_until_cursor)
    if line is None or re.search(r"\{[\w.]*$", line[2]):  # in braces, IPython completes variables
        return []
    *before, word = re.split(r"\s+", ("ask " if line[1] == "%%" else "") + line[2].lstrip())
    found = [option for option in _candidates(before, word) if option.casefold().startswith(word.casefold())]
    # IPython replaces only what follows the word's last delimiter, such as a colon.
    return [option[len(word) - len(event.symbol) :] for option in dict.fromkeys(found)]


def _candidates(before: list[str], word: str) -> list[str]:
    """Return what may follow the words `before`. `word` is the part that is already typed."""
    if not before:
        return list(COMMANDS)
    if (command := COMMANDS.get(before[0])) is None:
        return []
    flag = next((flag for flag in command.flags if flag.spelling == before[-1] and flag.takes_value), None)
    if flag and flag.name == "engine":
        from workbench.api.commands.launch import engine_names

        return ["auto", *engine_names()]
    if flag and flag.name == "remove":
        from workbench.api.commands.cache import downloaded_models

        return downloaded_models()
    if flag:
        return {
            "model": _running(),
            "models": _running(),
            "compare": _running(),
            "device": ["cpu", "cuda", "mps"],
        }.get(flag.name, list(flag.choices))
    if word.startswith("-") or command.argument is None:
        return [flag.spelling for flag in command.flags]
    return _arguments(command, word)


def _arguments(command: Command, word: str) -> list[str]:
    if command.argument == "source":
        from workbench.api.commands.cache import SUGGESTED, downloaded_models

        return [*downloaded_models(), *SUGGESTED, *_paths(word)]
    if command.argument == "engine":
        from workbench.api.commands.install import installable

        return installable()
    return {"model": _running(), "command": list(COMMANDS)}.get(str(command.argument), [])


def _running() -> list[str]:
    return [model.name for model in workbench.models()]


def _paths(word: str) -> list[str]:
    parent = word[: word.rfind("/") + 1]
    try:
        entries = sorted(Path(parent).expanduser().iterdir()) if word else []
        return [
            f"{parent}{entry.name}{'/' if entry.is_dir() else ''}"
            for entry in entries
            if (entry.is_dir() or entry.suffix == ".gguf") and not entry.name.startswith(".")
        ]
    except (OSError, RuntimeError):
        return []
