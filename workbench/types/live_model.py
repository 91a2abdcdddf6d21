"""A model object that the notebook lets an engine use."""

import threading
from collections.abc import Callable
from typing import Any


class LiveModel:
    """It never leaves the process, and holds the objects only until the model is stopped."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.is_released = threading.Event()  # the engine stands still, and holds no KV memory
        self.fingerprint = ""  # of the weights that the engine has last looked at
        self.refresh_fingerprint: Callable[[], object] = lambda: (
            None
        )  # any thread may have that brought up to date

    @property
    def base(self) -> Any:
        """The transformers model within whatever wraps it. LoRA layers sit inside that."""
        return self.layers[-1]

    @property
    def layers(self) -> list[Any]:
        """The object, and what it wraps in turn: by torch.compile, for several GPUs, or by PEFT."""
        layers = [self.model]
        while True:
            children = getattr(layers[-1], "_modules", {})
            if inner := [children[name] for name in ("_orig_mod", "module") if name in children]:
                layers.append(inner[0])
            elif hasattr(type(layers[-1]), "get_base_model"):
                layers.append(layers[-1].get_base_model())
            else:
                return layers

    def end(self) -> None:
        self.model = self.tokenizer = None
        self.refresh_fingerprint = lambda: None
