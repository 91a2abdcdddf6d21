"""This program prints the text of docs/flags.md, which it takes from the parsers."""

from workbench.kernel_ext.commands import COMMANDS, INTO

_HEAD = """# Flags

`%llm help COMMAND` prints the same. [Magics](magics.md) says how a line is read, and where each command is
explained. `%%llm` takes the flags of `ask`, and `python -m workbench serve` those of `launch` and `serve`,
except the ones that name a variable.
"""


def _row(flag):
    choices = f" ({_listed(flag.choices)})" if flag.choices else ""
    return f"| {_listed(flag.spellings)}{' VALUE' * flag.takes_value} | {flag.purpose}{choices} |"


def _listed(words):
    return ", ".join(f"`{word}`" for word in words)


def reference():
    with_result = _listed(name for name, command in COMMANDS.items() if INTO in command.flags)
    parts, first_in = [_HEAD, f"`--into NAME` stores the result of {with_result} in a variable.\n"], {}
    for name, command in COMMANDS.items():
        if not (flags := [flag for flag in command.flags if flag != INTO]):
            continue
        parts.append(f"## {name}\n\n`{command.usage(name)}`: {command.summary}.\n")
        if own := [flag for flag in flags if flag not in first_in]:
            parts.append("\n".join(["| Flag | Meaning |", "|---|---|", *map(_row, own), ""]))
        for earlier in dict.fromkeys(first_in[flag] for flag in flags if flag in first_in):
            shared = _listed(flag.spelling for flag in flags if first_in.get(flag) == earlier)
            if command.flags == COMMANDS[earlier].flags:
                shared = "all its flags"
            parts.append(f"As for [{earlier}](#{earlier}): {shared}.\n")
        first_in |= dict.fromkeys(own, name)
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
