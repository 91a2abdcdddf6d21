"""Read a checkpoint's tensors as numpy arrays, one at a time."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.engines.runners import tensor_names
from workbench.engines.runners.kernels.cpu.pool import Array

# The safetensors library gives numpy no bfloat16.
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


class StoredTensors:
    """StoredTensors finds tensors by the names that they had before any wrapper's."""

    def __init__(self, files: Iterable[str]) -> None:
        places: dict[str, tuple[str, int, dict[str, Any]]] = {}
        for file in files:
            with Path(file).open("rb") as opened:
                header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
                header.pop("__metadata__", None)
                places |= {name: (file, opened.tell(), entry) for name, entry in header.items()}
        self._places = {plain: places[name] for name, plain in tensor_names.unwrapped(places).items()}

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def can_read(self, name: str) -> bool:
        return name in self._places and self._places[name][2]["dtype"] in _DTYPES

    def read(self, name: str) -> Array:
        """Return a tensor that is mapped from its file. It takes memory only until it is dropped."""
        file, start, entry = self._places[name]
        offset, count = start + entry["data_offsets"][0], math.prod(entry["shape"])
        return np.asarray(np.memmap(file, _DTYPES[entry["dtype"]], "r", offset, count)).reshape(
            entry["shape"]
        )
