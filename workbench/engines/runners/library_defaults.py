"""Read a model's own generation config."""

from pathlib import Path
from typing import Any

import transformers

from workbench.types.checking import check_options
from workbench.types.options import Sampling

_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


def load_generation_config(folder: str) -> Any:
    name = "generation_config.json" if Path(folder, "generation_config.json").exists() else "config.json"
    return transformers.GenerationConfig.from_pretrained(folder, name)


def read_defaults(config: Any) -> tuple[Sampling, list[str]]:
    """Return the sampling defaults, and a note on any that we do not apply.

    As in `generate`, no `do_sample` means greedy.
    """
    names = ["repetition_penalty", *(["top_p", "top_k", "min_p"] if config.do_sample else [])]
    values = {name: getattr(config, name, None) for name in names} | {"stop": config.stop_strings}
    values["temperature"] = (
        (1.0 if config.temperature is None else config.temperature) if config.do_sample else 0.0
    )
    skipped = [name for name, off in _NOT_APPLIED.items() if getattr(config, name, None) not in (None, off)]
    notes = (
        [f"These settings of its generation config are not applied: {', '.join(skipped)}."] if skipped else []
    )
    return check_options(Sampling, values), notes


def read_end_ids(config: Any) -> set[int]:
    ids = config.eos_token_id
    return {ids} if isinstance(ids, int) else set(ids or ())
