"""Make a model's own modules read as in evaluation mode, on one thread only.

User code holds references to the real modules, which a module view cannot replace. So it runs on those, and
while it may, `nn.Module.training` is a property. Every other thread reads and writes the real mode.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

_hidden: dict[int, set[int]] = {}  # the ids of modules, by the id of the thread that evaluates them
_users: set["EvalMode"] = set()
_lock = threading.Lock()


class EvalMode:
    """An EvalMode keeps the property installed until it is closed."""

    def __init__(self) -> None:
        with _lock:
            if not _users:
                nn.Module.training = property(_get_training, _set_training)  # type: ignore[assignment]
            _users.add(self)

    @contextmanager
    def of(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        _hidden[threading.get_ident()] = set(map(id, modules))
        try:
            yield
        finally:
            del _hidden[threading.get_ident()]

    def close(self) -> None:
        with _lock:
            _users.remove(self)
            if not _users:
                del nn.Module.training


def _is_hidden(module: nn.Module) -> bool:
    return len(_hidden) > 0 and id(module) in _hidden.get(threading.get_ident(), ())


def _get_training(module: nn.Module) -> bool:
    if "training" not in module.__dict__:  # a scripted module has it elsewhere
        raise AttributeError("training")
    return False if _is_hidden(module) else module.__dict__["training"]


def _set_training(module: nn.Module, mode: bool) -> None:
    if not _is_hidden(module):  # a hook that restores the mode that it read would change the real one
        module.__dict__["training"] = mode
