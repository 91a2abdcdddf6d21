"""A live model is a transformers model object that the notebook shares with an engine."""

import threading
from collections.abc import Callable
from typing import Any


class LiveModel:
    """A LiveModel holds the notebook's model and tokenizer until the model is stopped.

    It never leaves the process.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.is_released = threading.Event()  # the engine is paused, and holds no KV memory
        self.fingerprint = ""  # of the weights, when the engine last checked them
        self.refresh_fingerprint: Callable[[], object] = lambda: None  # any thread may call it

    @property
    def base(self) -> Any:
        """Return the transformers model inside any wrappers. LoRA layers sit inside that model."""
        return self.wrappers[-1]

    @property
    def wrappers(self) -> list[Any]:
        """Return the object and all that it wraps, outermost first.

        The wrappers come from torch.compile, data parallelism or PEFT.
        """
        wrappers = [self.model]
        while True:
            children = getattr(wrappers[-1], "_modules", {})
            if inner := [children[name] for name in ("_orig_mod", "module") if name in children]:
                wrappers.append(inner[0])
            elif hasattr(type(wrappers[-1]), "get_base_model"):
                wrappers.append(wrappers[-1].get_base_model())
            else:
                return wrappers

    def end(self) -> None:
        """Drop the references to the notebook's objects."""
        self.model = self.tokenizer = None
        self.refresh_fingerprint = lambda: None
