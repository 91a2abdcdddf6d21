"""A live model is a transformers model object that the notebook shares with an engine."""

import threading
from collections.abc import Callable
from typing import Any

from workbench.types.records import EngineInfo


class LiveModel:
    """A LiveModel holds the notebook's model and tokenizer until the model is stopped.

    It never leaves the process.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.is_released = threading.Event()  # the engine is paused, and holds no KV memory
        # The engine keeps these current while it works.
        self.fingerprint = ""  # of all that the answers depend on; the same in another process
        self.has_user_code = False  # then equal fingerprints do not mean equal answers
        self.info: EngineInfo | None = None
        # These two cover less, and never change their form: stored checkpoints are keyed by them.
        self.weights_fingerprint = self.settings_fingerprint = ""
        # Any thread may call these. The first updates all of the above, and reads every weight.
        self.refresh_fingerprint: Callable[[], object] = lambda: None
        self.refresh_info: Callable[[], object] = lambda: None

    @property
    def base(self) -> Any:
        """Return the transformers model inside any wrappers. LoRA layers sit inside that model."""
        return self.wrappers[-1]

    @property
    def generation_config(self) -> Any:
        """Return the config that `generate` uses. One that is set on a PEFT model overrides its base's."""
        key = "generation_config"
        return next((vars(m)[key] for m in self.wrappers if key in vars(m)), self.base.generation_config)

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
        self.refresh_fingerprint = self.refresh_info = lambda: None
