"""Find a pickle with other weights than the safetensors beside it, without unpickling it.

Most such pairs are one model in two formats. torch's archive holds each tensor's bytes as an entry.
"""

import math
import re
import struct
import zipfile
from collections import defaultdict
from contextlib import suppress

from workbench.planning.metadata.tensors import Tensor
from workbench.planning.sources import weights
from workbench.planning.sources.files import Files

_WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}
_NUM_TENSORS, _NUM_VALUES = 16, 64  # that are compared
_ROUNDING = {"rel_tol": 2**-7, "abs_tol": 2**-24}  # bfloat16's precision, and the least float16

_Sample = tuple[str, list[float]]  # a dtype, and some values


def check_pickles(files: Files, tensors: dict[str, Tensor], pattern: str) -> None:
    """Raise LaunchError if other weights were saved later, in the local pickles whose names match."""
    repository, folder = files.repository, files.repository.folder
    pickles = sorted(name for name in repository.sizes if re.fullmatch(pattern, name))
    if not (tensors and pickles and repository.is_local):
        return
    if (folder / pickles[0]).stat().st_mtime_ns <= (folder / files.weights[0]).stat().st_mtime_ns:
        return
    # The last layers are the likeliest to have been trained.
    names = sorted(tensors, key=lambda name: -int((re.findall(r"\.(\d+)\.", name) or [0])[0]))
    compared = [tensors[name] for name in names if tensors[name].dtype in _WIDTHS][:_NUM_TENSORS]
    stored = _entries(files, pickles)
    if not all(stored[math.prod(tensor.shape)] for tensor in compared):  # an older format, or shared storage
        return
    for tensor in compared:
        others = stored[math.prod(tensor.shape)]
        if not any(_is_same(own, other) for own in _samples(files, tensor) for other in others):
            raise weights.two_sets(repository, files.weights[0], f"the newer {pickles[0]}")


def _entries(files: Files, pickles: list[str]) -> dict[int, list[_Sample]]:
    """Return the first values of each entry, in each dtype that it may have, by its number of values."""
    found = defaultdict(list)
    for name in pickles:
        with (
            suppress(zipfile.BadZipFile, OSError),
            zipfile.ZipFile(files.repository.folder / name) as archive,
        ):
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    start = file.read(4 * _NUM_VALUES)
                for dtype, width in _WIDTHS.items():
                    if "/data/" in entry.filename and entry.file_size % width == 0:
                        found[entry.file_size // width].append(_decode(start, dtype))
    return found


def _samples(files: Files, tensor: Tensor) -> list[_Sample]:
    """Return a tensor's first row and first column. A pickle may hold a matrix transposed."""
    (start, stop), width = tensor.data_offsets, _WIDTHS[tensor.dtype]
    steps = [width, width * tensor.shape[1]] if len(tensor.shape) == 2 and start < stop else [width]
    samples = []
    with files.open(tensor.file) as file:
        for step in steps:
            data = b""
            for at in range(start, stop, step)[:_NUM_VALUES]:
                file.seek(at)
                data += file.read(width)
            samples.append(_decode(data, tensor.dtype))
    return samples


def _decode(data: bytes, dtype: str) -> _Sample:
    if dtype == "BF16":  # the upper half of a float32
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return dtype, [value for (value,) in struct.iter_unpack("<e" if dtype == "F16" else "<f", data)]


def _is_same(one: _Sample, other: _Sample) -> bool:
    pairs = zip(one[1], other[1], strict=False)
    if one[0] == other[0]:
        return all(a == b for a, b in pairs)
    return all(math.isclose(a, b, **_ROUNDING) for a, b in pairs)
