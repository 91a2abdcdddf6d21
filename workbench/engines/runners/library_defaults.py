"""Load a model's generation config through transformers."""

from pathlib import Path

import transformers
from msgspec.structs import replace

from workbench.engines.text.generation_config import read_generation
from workbench.types.generation import Generation

_FILE = "generation_config.json"


def load_generation(folder: str) -> Generation:
    name = _FILE if Path(folder, _FILE).exists() else "config.json"
    return read_generation(transformers.GenerationConfig.from_pretrained(folder, name).to_dict())


def with_adapters_own(generation: Generation, folder: str) -> Generation:
    """Return the generation config that was saved with an adapter, or else the model's."""
    if not Path(folder, _FILE).exists():
        return generation
    own = load_generation(folder)
    return replace(own, end_ids=own.end_ids or generation.end_ids)
