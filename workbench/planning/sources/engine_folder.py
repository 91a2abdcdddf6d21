"""Give an engine a folder in which it finds just the model that was planned.

Libraries misread some folders: they trip over the byte-order mark of Windows editors, take a path for a glob
pattern, or pick up what an earlier save left behind. For those, the engine gets a folder of links and of
corrected copies. The user's own files stay as they are.
"""

import codecs
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from msgspec.structs import replace

from workbench.engines.identity import is_part_of_a_model
from workbench.planning.sources import adapters
from workbench.planning.sources.repository import is_disk_full
from workbench.planning.sources.weights import INDEX, PICKLE, SAFETENSORS
from workbench.types.errors import LaunchError, innermost
from workbench.types.plan import TOKENIZER_FILE, VOCABULARY_FILE, Checkpoint

_TEXT = (".json", ".txt", ".jinja")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TEMPLATE = "chat_template.jinja"


class _Layout:
    """A _Layout holds the entries that an engine should see, and why they are not those of the folder."""

    def __init__(self, checkpoint: Checkpoint, base: Checkpoint | None) -> None:
        self._folder = Path(checkpoint.path)
        self.entries: dict[str, Path | bytes] = {entry.name: entry for entry in self._folder.iterdir()}
        self.reasons: list[str] = []
        if re.search(r"[*?\[]", checkpoint.path):
            self.reasons.append(f"{checkpoint.path} has a character that libraries take for a pattern")
        if base:
            self._complete_tokenizer(checkpoint, base)
        else:
            self._keep_only(list(map(Path, checkpoint.weights)))
        for name, file in list(self.entries.items()):
            if (
                isinstance(file, Path)
                and file.suffix in _TEXT
                and is_part_of_a_model(file)
                and _has_bom(file)
            ):
                self.entries[name] = _as_utf8(file)
                self.reasons.append(f"{file} starts with a byte-order mark")

    def _keep_only(self, weights: list[Path]) -> None:
        """Leave only these weights for an engine to find, under the usual names."""
        if not weights:
            return
        whole = SAFETENSORS if weights[0].suffix == ".safetensors" else PICKLE
        stem, _, suffix = whole.partition(".")
        found = {self._folder / name for name in self.entries if re.fullmatch(rf"{stem}.*\.{suffix}", name)}
        listed = _listed(self._folder / (whole + INDEX))
        wanted = {os.path.relpath(file, self._folder) for file in weights}
        is_usual = found == set(weights) and (listed or {whole}) == wanted
        if adapters.CONFIG in self.entries:  # transformers would load that adapter unasked
            del self.entries[adapters.CONFIG]
            self.reasons.append(f"{self._folder} has an {adapters.CONFIG} beside its weights")
        if whole == PICKLE and SAFETENSORS + INDEX in self.entries:
            del self.entries[SAFETENSORS + INDEX]
            self.reasons.append(f"{self._folder} has an index of weights that are not there")
        if is_usual or (whole == PICKLE and listed == wanted):
            return
        if whole == PICKLE and len(weights) > 1:
            raise LaunchError(
                f"{self._folder} has no {whole}{INDEX} that lists its shards.", "Save the model again."
            )
        self.reasons.append(f"{self._folder} has weights that are left over, or have unusual names")
        for name in [name for name in self.entries if name.endswith((f".{suffix}", INDEX))]:
            del self.entries[name]
        if len(weights) == 1:
            self.entries[whole] = weights[0]
            return
        shards = {f"{stem}-{n:05}-of-{len(weights):05}.{suffix}": file for n, file in enumerate(weights, 1)}
        weight_map = {tensor: name for name, file in shards.items() for tensor in _tensors_in(file)}
        self.entries |= {
            **shards,
            whole + INDEX: json.dumps({"metadata": {}, "weight_map": weight_map}).encode(),
        }

    def _complete_tokenizer(self, adapter: Checkpoint, base: Checkpoint) -> None:
        """Add the base's files to an adapter that has only a part of a tokenizer, such as a chat template."""
        if not adapter.has_tokenizer or adapter.named(VOCABULARY_FILE):
            return
        names = {"config.json", *base.named(TOKENIZER_FILE)} - self.entries.keys()
        with suppress(FileNotFoundError):
            if json.loads((self._folder / "tokenizer_config.json").read_bytes()).get("chat_template"):
                names.discard(_TEMPLATE)  # the file would win over it
        self.entries |= {name: Path(base.folder, name) for name in names}
        self.reasons.append(f"{self._folder} has only a part of a tokenizer")


def misreading(checkpoint: Checkpoint, base: Checkpoint | None = None) -> str | None:
    """Return why an engine would misread the checkpoint's own folder. An adapter has a `base`."""
    return None if checkpoint.is_gguf else next(iter(_Layout(checkpoint, base).reasons), None)


def for_engines(checkpoint: Checkpoint, base: Checkpoint | None = None) -> Checkpoint:
    """Return the checkpoint, with its path pointing to a folder of links if its own would be misread."""
    if checkpoint.is_gguf or not (layout := _Layout(checkpoint, base)).reasons:
        return checkpoint
    facts = [(part.path, sorted(part.stamps.items())) for part in (checkpoint, base) if part]
    key = hashlib.sha256(os.fsencode(repr((facts, sorted(layout.entries))))).hexdigest()[:24]
    folder = platformdirs.user_cache_path("jupyter-llm-workbench") / "links" / key
    try:
        _write(folder, layout.entries)
    except OSError as error:
        raise LaunchError(
            f"{layout.reasons[0]}, and a corrected folder cannot be made in {folder.parent}.",
            "Free some space there." if is_disk_full(error) else "Set XDG_CACHE_HOME to a folder of yours.",
            detail=innermost(error),
        ) from None
    return replace(checkpoint, path=str(folder))


def _write(folder: Path, entries: dict[str, Path | bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Entry by entry: a cleaner may have removed some, and another launch may be reading the rest.
    with TemporaryDirectory(dir=folder.parent) as scratch:
        for name, content in entries.items():
            draft = Path(scratch, name)
            if isinstance(content, bytes):
                draft.write_bytes(content)
            else:
                draft.symlink_to(content)
            draft.replace(folder / name)


def _listed(index: Path) -> set[str]:
    return set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()


def _tensors_in(file: Path) -> list[str]:
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
    return [name for name in header if name != "__metadata__"]


def _has_bom(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:  # the engine names a file that it cannot read
        return opened.read(3).startswith(_BOMS)
    return False


def _as_utf8(file: Path) -> bytes:
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content  # a fault that the engine will name
