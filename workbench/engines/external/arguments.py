"""Parse the flags that the user passes on to a server with `engine_arg`."""

import re
import shlex

from workbench.types.checking import one_or_several
from workbench.types.errors import InputError

_OURS = ("--host", "--port", "--uds", "--api-key", "--served-model-name", "--config")


def engine_arguments(given: str | list[str] | None) -> list[str]:
    """Split `engine_arg` into arguments. Raise InputError for a flag that Workbench sets itself.

    One item may hold several words, "--seed 3", or a flag and its JSON.
    """
    arguments: list[str] = []
    for item in one_or_several(given):
        if pair := re.fullmatch(r"(-[\w.-]+)\s+([{\[].*)", item, re.DOTALL):
            arguments += pair.groups()
        elif re.match(r"-[\w.-]+(=[^\s{\[]+)?\s", item):
            try:
                arguments += shlex.split(item)
            except ValueError:
                raise InputError("A quotation mark in --engine-arg is not closed.", "Close it.") from None
        else:
            arguments.append(item)
    for flag in _flags(arguments):
        if len(flag) > 2 and any(ours.startswith(flag) for ours in _OURS):  # argparse takes abbreviations
            raise InputError(
                f"{flag} cannot be passed on: Workbench sets where the server listens, its key and its name.",
                "Use %llm serve to offer the model to others.",
            )
    return arguments


def has_flag(given: str | list[str] | None, *flags: str) -> bool:
    return not set(flags).isdisjoint(_flags(engine_arguments(given)))


def _flags(arguments: list[str]) -> list[str]:
    return [argument.partition("=")[0].replace("_", "-") for argument in arguments]
