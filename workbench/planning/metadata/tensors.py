"""Read the names, shapes and places of a checkpoint's tensors from its safetensors headers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from msgspec.structs import replace

from workbench.planning.sources.files import Files
from workbench.planning.sources.weights import two_sets
from workbench.types.errors import LaunchError

_MAX_HEADER_BYTES = 100_000_000
_PIECE_BYTES = 1 << 22


class Tensor(msgspec.Struct, frozen=True):
    """A Tensor describes one entry of a header. Its offsets count from the start of its file."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]
    file: str = ""

    @property
    def num_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


def damaged(where: str) -> LaunchError:
    return LaunchError(f"{where} is cut short or damaged.", "Delete it and download it again.")


def refuse_lfs_pointer(where: str, first_bytes: bytes) -> None:
    if first_bytes == b"version ":
        raise LaunchError(f"{where} is a Git LFS pointer, not the weights.", "Run: git lfs pull")


def read_tensors(files: Files) -> dict[str, Tensor]:
    """Return the tensors of all the weights, by name. A pickle has no header, and so gives none."""
    with ThreadPoolExecutor(8) as pool:  # a large model has a hundred shards, each a request away
        headers = list(pool.map(partial(_read_header, files), files.weights))
    tensors: dict[str, Tensor] = {}
    for header in headers:
        # Some shards repeat a tied tensor. A file that mostly repeats the others is another save.
        if len(repeated := header.keys() & tensors.keys()) > max(1, len(header) / 2):
            name = min(repeated)
            raise two_sets(files.repository, tensors[name].file, header[name].file)
        tensors |= header
    return tensors


def content(files: Files, tensor: Tensor) -> Iterator[bytes]:
    """Yield the bytes of a downloaded tensor, in pieces."""
    start, stop = tensor.data_offsets
    with files.open(tensor.file) as file:
        file.seek(start)
        for at in range(start, stop, _PIECE_BYTES):
            yield file.read(min(_PIECE_BYTES, stop - at))


def _read_header(files: Files, name: str) -> dict[str, Tensor]:
    with files.open(name) as file:
        refuse_lfs_pointer(files.where(name), start := file.read(8))
        if not name.endswith(".safetensors"):
            return {}
        if (header_bytes := int.from_bytes(start, "little")) > _MAX_HEADER_BYTES:
            raise damaged(files.where(name))
        header = file.read(header_bytes)
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {key: msgspec.json.decode(entry, type=Tensor) for key, entry in entries.items()}
    except (msgspec.DecodeError, UnicodeError):
        raise damaged(files.where(name)) from None
    for key, tensor in tensors.items():
        first, last = (8 + header_bytes + offset for offset in tensor.data_offsets)
        if last > files.size(name):
            raise damaged(files.where(name))
        tensors[key] = replace(tensor, data_offsets=(first, last), file=name)
    return tensors
