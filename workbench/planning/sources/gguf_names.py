"""Work out from their names which GGUF files make up one model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from workbench.types.errors import InputError, LaunchError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.(?:gguf|safetensors|bin)$)", re.IGNORECASE)
_QUANTIZATION = r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?16|FP?32|MXFP4\w*)"
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-")  # as llama.cpp knows them
_USUAL = "Q4_K_M"


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def stem(name: str) -> str:
    """Return the name without folder, shard number and suffix."""
    return PurePosixPath(_SHARD.sub("", name)).stem


def quantization(name: str) -> str | None:
    found = re.findall(rf"(?:^|[-._/])({_QUANTIZATION})(?=[-./]|$)", _SHARD.sub("", name), re.IGNORECASE)
    return found[-1].upper() if found else None


def shards(name: str, present: list[str]) -> list[str]:
    """Return all shards of the model that `name` belongs to, in order.

    Other formats are split the same way.
    """
    shard = _SHARD.search(name)
    if shard and not int(shard[1]):  # a few are counted from 0, and end where they like
        shard = None
    parts = [_SHARD.sub(rf"-{n:05}-of-\2", name) for n in range(1, int(shard[2]) + 1)] if shard else [name]
    if missing := [part for part in parts if part not in present]:
        raise LaunchError(f"{missing[0]} is missing.", "A split model needs all its shards in one folder.")
    return parts


def _is_companion(name: str) -> bool:
    """Return whether the file is a vision projector or calibration data, and not a model."""
    return "mmproj" in stem(name).lower() or ("imatrix" in stem(name).lower() and not quantization(name))


def _models(names: Iterable[str]) -> list[str]:
    """Return the GGUF files that are models. A speculative draft counts only if nothing else does."""
    files = sorted(name for name in names if is_gguf(name) and not _is_companion(name))
    for is_draft in (_DRAFT.search, _DRAFT.match):
        if found := [name for name in files if not is_draft(stem(name))]:
            return found
    return files


def sizes_by_quantization(sizes: dict[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name in _models(sizes):
        if tag := quantization(name):
            found[tag] = found.get(tag, 0) + sizes[name]
    return found


def choose(names: list[str], wanted: str | None, where: str) -> list[str]:
    """Return the shards of the model whose quantization or file name is `wanted`.

    By default that is the only model, or else the Q4_K_M one.
    """
    if wanted in names and is_gguf(wanted):
        return shards(wanted, names)
    models = {_SHARD.sub("", name): name for name in _models(names)}
    if not models:
        raise LaunchError(f"{where} has no GGUF model.", "Leave out the part after the colon.")
    if wanted and is_gguf(wanted):
        matches = [whole for whole in models if whole == _SHARD.sub("", wanted)]
    elif wanted or len(models) > 1:
        matches = [whole for whole in models if quantization(whole) == (wanted or _USUAL).upper()]
    else:
        matches = list(models)
    if len(matches) == 1:
        return shards(models[matches[0]], names)
    tags = [quantization(whole) for whole in models]
    choices = ", ".join(
        tag if tag and tags.count(tag) == 1 else name for tag, name in zip(tags, models, strict=True)
    )
    problem = f"no {wanted}" if wanted and not matches else f"{len(matches) or len(models)} GGUF models"
    raise InputError(f"{where} has {problem}.", f"Name one after a colon: {choices}.")
