"""Find a LoRA that is to run unmerged beside others, and check that it can."""

import math
from collections.abc import Callable
from typing import Any

from workbench.engines.text.generation_config import read_generation
from workbench.planning.metadata.adapter import beyond_a_plain_lora, check_adapter, doubts
from workbench.planning.metadata.tensors import read_tensors
from workbench.planning.sources.adapters import CONFIG, open_adapter
from workbench.planning.sources.files import Files
from workbench.planning.sources.source import normalize, pasted_options
from workbench.types.errors import InputError
from workbench.types.generation import Generation
from workbench.types.internals import Adapter
from workbench.types.options import HubName
from workbench.types.plan import Checkpoint
from workbench.types.records import Progress

_TEMPLATE, _GENERATION = "chat_template.jinja", "generation_config.json"


class UnmergedLora:
    """An UnmergedLora reads an adapter's config and its tensors' shapes, before any download."""

    def __init__(self, given: object, hub: HubName) -> None:
        self.source = normalize(given)
        self._files: Files = open_adapter(
            self.source, hub, pasted_options(given).get("revision"), can_wait=True
        )
        check_adapter(self._files)
        if not self._files.weights[0].endswith(".safetensors"):
            raise InputError("It is saved as a pickle.", option="with_adapter")
        tensors = read_tensors(self._files)
        if beyond := beyond_a_plain_lora(self._files, tensors):
            raise InputError(f"It has {beyond}, which is more than a plain LoRA.", option="with_adapter")
        self.num_bytes = 4 * sum(math.prod(tensor.shape) for tensor in tensors.values())
        if not self.num_bytes:
            raise InputError(
                "It was saved without its weights' values.", "Save it with trainer.save_model()."
            )

    def download(self, on_progress: Callable[[Progress], None]) -> Checkpoint:
        self._files.download(on_progress)
        return self._files.checkpoint

    def as_adapter(self, name: str) -> Adapter:
        config, template = self._files.read_json(CONFIG), self._files.repository.find(_TEMPLATE)
        tokenizer = self._files.optional_json("tokenizer_config.json")
        text = template.read_text("utf-8") if template else tokenizer.get("chat_template")
        end = tokenizer.get("eos_token")
        return Adapter(
            name=name,
            file=self._files.checkpoint.weights[0],
            alpha=float(config.get("lora_alpha", 8)),
            alpha_pattern=tuple((config.get("alpha_pattern") or {}).items()),
            uses_rslora=bool(config.get("use_rslora")),
            template=text if isinstance(text, str) else None,
            end_token=end.get("content") if isinstance(end, dict) else end,
            generation=self._generation(),
        )

    def check_against(self, base_config: dict[str, Any]) -> None:
        """Raise InputError if a config.json beside the adapter describes another model."""
        for doubt in doubts(self._files, base_config):
            raise InputError(doubt.cause, doubt.remedy)

    def _generation(self) -> Generation | None:
        if not (saved := self._files.optional_json(_GENERATION)):
            return None
        generation = read_generation(saved, self._files.where(_GENERATION))
        if generation.unsupported:
            raise InputError(
                f"Its generation config sets {generation.unsupported[0]}.",
                "Remove that setting.",
                option="with_adapter",
            )
        return generation
