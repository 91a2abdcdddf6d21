"""Every public name, argument, flag and route, one to a line. Run it to print them."""

import inspect
import re
from typing import get_args, get_type_hints

import workbench
from workbench.kernel_ext.commands import COMMANDS
from workbench.server.app import make_app
from workbench.server.traffic import Traffic


def _call(name, function):
    """Positional arguments in their order, and each keyword on a line of its own."""
    positional, keywords = [], []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            unpacked = get_args(parameter.annotation)
            keywords += get_type_hints(unpacked[0]) if unpacked else []  # the rest are pinned as flags
        elif parameter.kind is parameter.KEYWORD_ONLY:
            keywords.append(parameter.name)
        elif parameter.name != "self":
            positional.append("*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name)
    return [f"{name}({', '.join(positional)})", *(f"{name} {keyword}=" for keyword in keywords)]


def _members(kind):
    names = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("workbench")):
        attributes = re.findall(r"\bself\.(\w+)", inspect.getsource(base))
        names.update(vars(base), inspect.get_annotations(base), attributes)
    for name in (name for name in names if not name.startswith("_")):
        member, whole = getattr(kind, name, None), f"{kind.__name__}.{name}"
        yield from _call(whole, member) if inspect.isfunction(member) else [whole]


def surface():
    lines = []
    for name in workbench.__all__:
        value = getattr(workbench, name)
        lines += [name, *_members(value)] if inspect.isclass(value) else _call(name, value)
    for name, command in COMMANDS.items():
        lines += [command.usage(name), *(f"%llm {name} {flag.spelling}" for flag in command.flags)]
    paths = make_app(None, (), (), Traffic())._app.openapi()["paths"]
    return sorted([*lines, *(f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs)])


if __name__ == "__main__":
    print(*surface(), sep="\n")
