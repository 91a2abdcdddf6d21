"""Keep IPython's own syntax out of prompts: to it, a final ? asks for help and >>> is a pasted prompt."""

import re
from collections.abc import Callable
from typing import Any

from IPython.core import inputtransformer2 as transforms

_LINE = re.compile(r"\s*(?:[\w.]+\s*=\s*)?%llm\s")


class LlmLine(transforms.TokenTransformBase):
    """This transform claims a %llm line before IPython's help transform can.

    It works on tokens, so it leaves string literals alone.
    """

    priority = 0

    @classmethod
    def find(cls, tokens_by_line: list[list[Any]]) -> "LlmLine | None":
        for tokens in tokens_by_line:
            first = next((token for token in tokens if token.string.strip()), None)
            if first and _LINE.match(first.line) and not first.line[: first.start[1]].strip():
                return cls(first.start)
        return None

    def transform(self, lines: list[str]) -> list[str]:
        column = lines[self.start_line].index("%llm")
        end = transforms.find_end_of_continued_line(lines, self.start_line)
        typed = transforms.assemble_continued_line(lines, (self.start_line, column), end).removeprefix("%llm")
        call = f"{lines[self.start_line][:column]}get_ipython().run_line_magic('llm', {typed.strip()!r})\n"
        return [*lines[: self.start_line], call, *lines[end + 1 :]]


def llm_cell(lines: list[str]) -> list[str]:
    """Transform a %%llm cell ahead of IPython's cleanup, which would strip >>> and indentation from it."""
    return list(transforms.cell_magic(lines)) if lines and re.match(r"%%llm\s", lines[0]) else lines


llm_cell.has_side_effects = True  # type: ignore[attr-defined]  # a terminal must still see the cell as open


def rescue_questions(shell: Any, run_line: Callable[[str], object]) -> None:
    """Make `%llm ask Why?` work in the very cell that loads the extension.

    That cell was transformed before our transforms existed, so IPython has turned the line into a help lookup
    of `Why`. Until the cell ends, such lookups run their original lines.
    """
    raw = shell.history_manager.input_hist_raw[-1] if shell.history_manager else ""
    lost: dict[str, list[str]] = {}
    for line in raw.splitlines():
        if _LINE.match(line) and line.rstrip().endswith("?"):
            look_up = transforms.TransformerManager().transform_cell(line.strip())
            lost.setdefault(look_up.strip(), []).append(line)
    if not lost:
        return
    magics = shell.magics_manager.magics["line"]
    originals = {name: shell.find_line_magic(name) for name in ("pinfo", "pinfo2", "psearch")}

    def stand_in(name: str) -> Callable[..., object]:
        def look_up(target: str, *args: Any, **kwargs: Any) -> object:
            if lines := lost.get(f"get_ipython().run_line_magic({name!r}, {target!r})"):
                lines.append(lines.pop(0))  # the line may stand in a loop
                target, _, typed = lines[-1].partition("%llm")
                result = run_line(typed.strip())
                if name_given := target.strip("= \t"):
                    shell.user_ns[name_given] = result
                return result
            return originals[name](target, *args, **kwargs)

        return look_up

    def restore(_result: object) -> None:
        magics.update(originals)
        shell.events.unregister("post_run_cell", restore)

    magics.update({name: stand_in(name) for name in originals})
    shell.events.register("post_run_cell", restore)
