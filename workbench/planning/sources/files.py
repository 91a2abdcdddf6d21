"""Select, read and download the files of one model. Their headers can be read before they are downloaded."""

import io
import json
import re
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from workbench.engines import identity
from workbench.planning.sources import gguf_names
from workbench.planning.sources.repository import Repository
from workbench.types.errors import LaunchError
from workbench.types.plan import Checkpoint
from workbench.types.records import Progress
from workbench.types.units import format_bytes

_SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_FIRST_READ_BYTES = 1 << 16


def weight_files(names: list[str], prefixes: tuple[str, str] = ("model", "pytorch_model")) -> list[str]:
    """Return the files of one copy of the weights, since repositories often hold several formats."""
    for prefix, suffix in zip(prefixes, (".safetensors", ".bin"), strict=True):
        if found := sorted(name for name in names if name.startswith(prefix) and name.endswith(suffix)):
            gguf_names.shards(found[0], names)
            return found
    return []


def support_files(names: list[str], *, with_code: bool) -> list[str]:
    suffixes = (*_SUPPORT_FILES, ".py") if with_code else _SUPPORT_FILES
    return sorted(name for name in names if name.endswith(suffixes) and "/" not in name)


def select_files(
    names: list[str], wanted: str | None, where: str, *, prefer_gguf: bool, with_code: bool
) -> list[str]:
    """Return a model's GGUF shards, or else its weights with its config and tokenizer files."""
    top = [name for name in names if "/" not in name]
    if wanted or (any(map(gguf_names.is_gguf, names)) and (prefer_gguf or not weight_files(top))):
        return gguf_names.choose(names, wanted, where)
    return [*support_files(top, with_code=with_code), *weight_files(top), *_module_files(names)]


def _module_files(names: list[str]) -> list[str]:
    """Return the files of the folders in which sentence-transformers keeps its pooling and further layers."""
    found = sorted(filter(_OF_A_MODULE.fullmatch, names)) if "modules.json" in names else []
    return [
        name
        for name in found
        if not name.endswith(".bin") or f"{Path(name).parent}/model.safetensors" not in found
    ]


class Files:
    """Files gives access to one model's files in a repository, whether or not they are downloaded."""

    def __init__(self, source: str, repository: Repository, names: list[str]) -> None:
        self.source, self.repository, self.names = source, repository, names
        self.is_gguf = any(map(gguf_names.is_gguf, names))

    @cached_property
    def _found(self) -> dict[str, Path]:
        return {name: path for name in self.names if (path := self.repository.find(name))}

    @property
    def _missing(self) -> list[str]:
        return [name for name in self.names if name not in self._found]

    @property
    def download_bytes(self) -> int:
        return sum(map(self.size, self._missing))

    @property
    def checkpoint(self) -> Checkpoint:
        folder = self.repository.folder
        paths = tuple(str(folder / name) for name in self.names)
        return Checkpoint(
            self.source,
            paths[0] if self.is_gguf else str(folder),
            self.is_gguf,
            paths,
            str(folder),
            {} if self._missing else identity.stamps_of(self._found),
            self.repository.commit,
        )

    @property
    def portable_checkpoint(self) -> Checkpoint:
        """Return the checkpoint with stamps that any machine gives the same model, downloaded or not."""
        checkpoint, repository = self.checkpoint, self.repository
        names = [name for name in self.names if identity.is_part_of_a_model(Path(name))]
        if repository.commit:
            stamps = dict.fromkeys(names, f"commit:{repository.commit}")
        elif all(name in repository.hashes for name in names):
            stamps = {name: identity.stamp_of_hash(repository.hashes[name]) for name in names}
        else:
            stamps = identity.content_stamps(checkpoint)
        return replace(checkpoint, stamps=stamps)

    def size(self, name: str) -> int:
        return self.repository.sizes[name]

    def where(self, name: str = "") -> str:
        """Return the location of a file, for use in messages."""
        return f"{self.repository.place if self._missing else self.repository.folder}/{name}".rstrip("/")

    def open(self, name: str) -> BinaryIO:
        if name not in self._found:
            return io.BufferedReader(_RemoteFile(self.repository, name))
        return self._found[name].open("rb")

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            with self.open(name) as file:
                return dict(json.load(file))
        except (OSError, TypeError, ValueError) as error:
            raise LaunchError(
                f"{self.where(name)} cannot be read ({error}).", "Repair it, or download it again."
            ) from None

    def check_disk(self) -> None:
        """Raise LaunchError if the download would not fit the disk."""
        if (hub := self.repository.hub) and self.download_bytes:
            existing = next(path for path in (hub.cache_folder, *hub.cache_folder.parents) if path.exists())
            if (free := shutil.disk_usage(existing).free) < self.download_bytes:
                sizes = f"{format_bytes(free)} free, and the download is {format_bytes(self.download_bytes)}"
                raise hub.disk_full(f"has {sizes}")

    def download(self, on_progress: Callable[[Progress], None]) -> Checkpoint:
        total, done = self.download_bytes, 0

        def report(num_bytes: int) -> None:
            on_progress(Progress("Downloading", min(total, done + num_bytes), total or None, in_bytes=True))

        for name in self.names:
            if self._found.get(name) != (path := self.repository.folder / name):
                self.repository.download(name, report)
                done += 0 if name in self._found else self.size(name)
                self._found[name] = path
        self.repository.mark_complete()
        return self.checkpoint


class _RemoteFile(io.RawIOBase):
    """This reads a remote file from its start, in growing pieces: a header has kilobytes, or megabytes."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name = repository, name
        self._piece, self._num_fetched = io.BytesIO(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        start = self._num_fetched
        stop = min(self._repository.sizes[self._name], max(_FIRST_READ_BYTES, 3 * start))
        if start < stop:
            data = self._repository.read(self._name, start, stop)
            self._piece, self._num_fetched = io.BytesIO(data), start + len(data)
        return self._piece.readinto(buffer)
