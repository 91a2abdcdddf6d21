"""Read a PEFT LoRA's matrices, for any runner that applies them unmerged."""

import re
from typing import NamedTuple

import numpy as np

from workbench.engines.runners.fused.tensors import StoredTensors
from workbench.engines.runners.kernels.cpu.linear import widened
from workbench.engines.runners.kernels.cpu.pool import Array
from workbench.types.errors import InputError
from workbench.types.internals import Adapter

_NAME = re.compile(
    r"(?P<module>(?P<stack>.*?)\b(?:layers|h|blocks)\.(?P<layer>\d+)\.(?P<part>.+))\.lora_[AB]\.weight"
)
_OTHER_STACKS = re.compile(r"vision|visual|audio|encoder|resampler|connector")


class LowRank(NamedTuple):
    """A LowRank adds `up @ down @ x` to a linear layer's output. `up` has the adapter's scale in it."""

    down: Array
    up: Array


Lora = dict[tuple[int, str], LowRank]  # by the layer, and the module's name within it


def unfit(cause: str) -> InputError:
    return InputError(cause, option="with_adapter")


def read_lora(adapter: Adapter) -> Lora:
    tensors, lora = StoredTensors([adapter.file]), Lora()
    for name in tensors.names:
        if not (found := _NAME.fullmatch(name)) or _OTHER_STACKS.search(found["stack"]):
            raise unfit(f"It changes {name}, which lies outside the decoder's layers.")
        if (key := (int(found["layer"]), found["part"])) in lora:
            continue
        names = [f"{found['module']}.lora_{half}.weight" for half in "AB"]
        if not all(map(tensors.can_read, names)):
            raise unfit(f"It lacks one of the two matrices of {found['module']}.")
        down, up = (widened(tensors.read(own)) for own in names)
        if not (down.ndim == up.ndim == 2 and len(down) == up.shape[1]):
            raise unfit(f"It changes {found['module']}, which is no linear layer.")
        if not np.isfinite(down.sum() + up.sum()):
            raise unfit(f"Its weights for {found['module']} are NaN or infinite.")
        up *= _alpha_of(adapter, found["module"]) / (len(down) ** 0.5 if adapter.uses_rslora else len(down))
        lora[key] = LowRank(down, up)
    return lora


def check_shape(key: tuple[int, str], matrices: LowRank, num_inputs: int, num_outputs: int) -> None:
    if (own := (matrices.down.shape[1], len(matrices.up))) != (num_inputs, num_outputs):
        raise InputError(
            f"It was trained on another model: its {key[1]} maps {own[0]} values to {own[1]}, "
            f"and this model's "
            f"{num_inputs} to {num_outputs}.",
            "Launch the model that it was trained on.",
            option="with_adapter",
        )


def _alpha_of(adapter: Adapter, module: str) -> float:
    matching = (
        alpha for pattern, alpha in adapter.alpha_pattern if re.fullmatch(rf"(.*\.)?({pattern})", module)
    )
    return next(matching, adapter.alpha)
