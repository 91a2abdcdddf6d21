"""Bundle a panel's script and styles. anywidget takes one module, so ours are joined with no build step."""

import re
from importlib.resources import files

from workbench.render.page import stylesheet

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def script(entry: str) -> str:
    """Concatenate a module and its imports. They share one scope, so their top-level names must differ."""
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in modules:
            source = _read(name)
            for dependency in _IMPORT.findall(source):
                add(dependency)
            modules[name] = _IMPORT.sub("", source)

    add(entry)
    return "\n".join(modules.values())


def styles(*names: str) -> str:
    return "\n".join((stylesheet("card", "prose"), *map(_read, ("panel.css", *names))))


def _read(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text("utf-8")
