"""`%%llm --chat` keeps a conversation in a variable, and knows which cell wrote each turn."""

import keyword
from dataclasses import dataclass
from typing import Any

from workbench.kernel_ext.cell_history import Cell
from workbench.types.errors import InputError

Messages = list[Any]


@dataclass(frozen=True)
class _Turn:
    """A _Turn is known by its very messages, so the variable stays a plain list that the user may change."""

    cell: Cell
    question: object
    system: object  # the system message that it set, if any
    former_system: Messages  # the one that it replaced, if any


class CellChats:
    """CellChats replaces a cell's turns when that cell runs again. A variable changes only with a reply."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._turns: dict[str, list[_Turn]] = {}  # by variable

    def before(self, name: str, cell: Cell) -> Messages:
        """Return the conversation that this run of a cell goes on with."""
        messages = self._read(name)
        turns = self._turns_within(name, messages)
        first = next(
            (at for at, turn in enumerate(turns) if turn.cell.key == cell.key and turn.cell is not cell),
            len(turns),
        )
        for turn in reversed(turns[first:]):
            messages = messages[: next((at for at, own in enumerate(messages) if own is turn.question), None)]
            if messages and messages[0] is turn.system:
                messages = [*turn.former_system, *messages[1:]]
        return messages

    def add(self, name: str, cell: Cell, earlier: Messages, system: str | None, new: Messages) -> None:
        whole = [*with_system(earlier, system), *new]
        own_system = None if system is None else whole[0]
        turn = _Turn(cell, new[0], own_system, earlier[:1] if _has_system(earlier) else [])
        self._turns[name] = [*self._turns_within(name, earlier), turn]
        self._namespace[name] = whole

    def _turns_within(self, name: str, messages: Messages) -> list[_Turn]:
        ids = set(map(id, messages))
        return [turn for turn in self._turns.get(name, ()) if id(turn.question) in ids]

    def _read(self, name: str) -> Messages:
        from workbench.api.inputs.prompts import to_messages

        if not name.isidentifier() or keyword.iskeyword(name):
            raise InputError(f"--chat needs the name of a variable, not {name!r}.")
        value = self._namespace.get(name, [])
        try:
            if not isinstance(value, list):
                raise InputError(f"It is a {type(value).__name__}, and no list of messages.")
            if value:
                to_messages(value)
        except InputError as error:
            raise InputError(
                f"{name} is not a conversation, so it is left as it is. {error.cause}",
                f"Choose another name, or start anew with: {name} = []",
            ) from None
        return list(value)


def with_system(messages: Messages, system: str | None) -> Messages:
    if system is None:
        return messages
    return [{"role": "system", "content": system}, *messages[1 if _has_system(messages) else 0 :]]


def _has_system(messages: Messages) -> bool:
    return bool(messages) and isinstance(messages[0], dict) and messages[0]["role"] in ("system", "developer")
