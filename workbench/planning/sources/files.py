"""Select, read and download the files of one model. Their headers can be read before they are downloaded."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from workbench.engines import identity
from workbench.planning.sources import gguf_names, weights
from workbench.planning.sources.repository import Repository
from workbench.types.errors import LaunchError
from workbench.types.plan import Checkpoint
from workbench.types.records import Progress
from workbench.types.units import format_bytes

_SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")


def support_files(names: list[str], *, with_code: bool) -> list[str]:
    suffixes = (*_SUPPORT_FILES, ".py") if with_code else _SUPPORT_FILES
    return sorted(
        name
        for name in names
        if (name.endswith(suffixes) and "/" not in name) or _NAMED_TEMPLATE.fullmatch(name)
    )


def select_files(
    repository: Repository, wanted: str | None, *, prefer_gguf: bool, with_code: bool
) -> tuple[list[str], list[str]]:
    """Return a model's files, and those of them that are its weights."""
    names = list(repository.sizes)
    if wanted or (any(map(gguf_names.is_gguf, names)) and (prefer_gguf or not weights.has_weights(names))):
        shards = gguf_names.choose(names, wanted, repository.place)
        return shards, shards
    chosen = weights.choose(repository)
    return [*support_files(names, with_code=with_code), *chosen, *_module_files(names)], chosen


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

    def __init__(self, source: str, repository: Repository, names: list[str], weights: list[str]) -> None:
        self.source, self.repository, self.names, self.weights = source, repository, names, weights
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
            tuple(str(folder / name) for name in self.weights),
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

    def is_here(self, name: str) -> bool:
        return name in self._found

    def open(self, name: str) -> BinaryIO:
        return self.repository.open(name)

    def read_json(self, name: str) -> dict[str, Any]:
        return self.repository.read_json(name)

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if name in self.names else {}

    def check_disk(self) -> None:
        """Raise LaunchError if the download would not fit the disk."""
        if (
            (hub := self.repository.hub)
            and self.download_bytes
            and (free := hub.free_bytes) < self.download_bytes
        ):
            sizes = f"{format_bytes(free)} free, and the download is {format_bytes(self.download_bytes)}"
            raise hub.disk_full(f"has {sizes}")

    def download(self, on_progress: Callable[[Progress], None]) -> Checkpoint:
        total, done = self.download_bytes, 0

        def report(num_bytes: int) -> None:
            on_progress(Progress("Downloading", min(total, done + num_bytes), total or None, in_bytes=True))

        for name in self.names:
            if self._found.get(name) != (path := self.repository.folder / name):
                try:
                    self.repository.download(name, report)
                except LaunchError:
                    self.check_disk()  # a client does not always say that this was why
                    raise
                done += 0 if name in self._found else self.size(name)
                self._found[name] = path
        self.repository.mark_complete()
        return self.checkpoint
