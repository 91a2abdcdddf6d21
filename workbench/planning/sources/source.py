"""Parse what a user names as a model, and find its files."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from workbench.engines.environments import is_importable
from workbench.planning.sources import gguf_names
from workbench.planning.sources.files import Files, select_files
from workbench.planning.sources.repository import Hub, IsUsable, Repository, sizes_of
from workbench.types.errors import InputError, LaunchError, WorkbenchError
from workbench.types.options import HubName

_HUB_ID = re.compile(
    r"(?P<site>(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co|(?P<modelscope>modelscope\.cn/models))/)?"
    r"(?P<id>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)"
    r"(?::(?P<tag>\w[\w./-]*)"
    r"|/(?:tree|blob|resolve)/(?P<revision>[\w.%-]+)(?:/(?P<file>[^?]+\.gguf)|/[\w.-]+\.\w+)?"
    r"|(?(site)/(?:summary|files|discussions|commits)\b[\w/.-]*|(?!)))?"
    r"/?(?:[?#].*)?"
)
_DEEPER = ("*/*.gguf", "*/*.safetensors", "[0-9]*_*/*", "additional_chat_templates/*")


def normalize(source: object) -> str:
    """Return the source as an absolute path or a Hub id. Raise InputError if it is neither.

    After a colon, a folder or an id may name one of its GGUF models.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A model's source is a Hub id, a folder, a GGUF file or a transformers model, not a "
            f"{type(source).__name__}.",
            "For a pipeline or a trainer, give its .model, and the tokenizer as tokenizer=.",
        )
    text = str(os.fspath(source)).strip()
    expanded = os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    place, wanted = _split(expanded)
    if place and (Path(place).is_dir() or (Path(place).is_file() and gguf_names.is_gguf(place))):
        absolute = os.path.abspath(place)  # noqa: PTH100 (a link's own name is the model's name)
        return f"{absolute}:{wanted}" if wanted else absolute
    if Path(expanded).is_file():
        raise InputError(f"{text} is no .gguf file.", "Give the folder that holds the model's config.json.")
    match = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if match and not gguf_names.is_gguf(match["id"]):
        return ":".join(map(unquote, filter(None, match.group("id", "tag", "file"))))
    if "://" in text:
        raise InputError(
            f"{text} is no model's page on huggingface.co or modelscope.cn.",
            "Give its id, OWNER/NAME; for one of its GGUF models, OWNER/NAME:Q4_K_M.",
        )
    if gguf_names.is_gguf(text):
        raise InputError(f"There is no file {text}.", "For one on the Hub, write REPOSITORY:FILE.")
    raise InputError(
        f"{text!r} is neither a folder nor a Hub id.",
        "A Hub id looks like HuggingFaceTB/SmolLM2-360M-Instruct.",
    )


def pasted_options(source: object) -> dict[str, str]:
    """Return the revision and the hub that a pasted URL names."""
    match = _HUB_ID.fullmatch(source.strip()) if isinstance(source, str) else None
    if match is None or is_local(normalize(source)):
        return {}
    revision = None if match["revision"] == "main" else match["revision"]
    return ({"revision": unquote(revision)} if revision else {}) | (
        {"hub": "modelscope"} if match["modelscope"] else {}
    )


def default_name(source: str) -> str:
    place, wanted = _split(source)
    return gguf_names.stem(wanted or place) if gguf_names.is_gguf(source) else Path(source).name


def names_gguf(source: str) -> bool:
    return gguf_names.is_gguf(source) or _split(source)[1] is not None


def is_local(source: str) -> bool:
    return Path(source).is_absolute()


def find_hub(name: HubName) -> Hub:
    """Return a hub. Its client is imported only now."""
    if name == "huggingface":
        from workbench.planning.sources.huggingface import HuggingFace

        return HuggingFace()
    if not is_importable("modelscope_hub"):
        raise LaunchError("ModelScope's client is not installed.", "Run: %llm install modelscope")
    from workbench.planning.sources.modelscope import ModelScope

    return ModelScope()


def open_repository(
    place: str, hub: HubName, revision: str | None, is_usable: IsUsable, can_wait: bool
) -> Repository:
    if not is_local(place):
        return find_hub(hub).open(place, revision, is_usable, can_wait)
    folder = Path(place).parent if Path(place).is_file() else Path(place)
    deeper = [file for pattern in _DEEPER for file in folder.glob(pattern)] if Path(place).is_dir() else []
    return Repository(place, folder, sizes_of(folder, (*folder.iterdir(), *deeper)))


class Source:
    """A Source lists a model's repository once. The repository may hold the model in two formats."""

    def __init__(
        self,
        source: str,
        hub: HubName = "huggingface",
        revision: str | None = None,
        *,
        with_code: bool = False,
        can_wait: bool = True,
    ) -> None:
        self._source, self._with_code = source, with_code
        self._place, self._wanted = _split(source)
        if self._wanted and Path(self._place).is_file():
            raise InputError(
                f"{self._place} is one model already.", f"Leave out :{self._wanted}, or give the folder."
            )
        self._repository = open_repository(self._place, hub, revision, self._is_usable, can_wait)

    def files(self, *, prefer_gguf: bool = False) -> Files:
        return Files(self._source, self._repository, *self._select(self._repository, prefer_gguf))

    def _select(self, repository: Repository, prefer_gguf: bool) -> tuple[list[str], list[str]]:
        if is_local(self._place) and Path(self._place).is_file():
            shards = gguf_names.shards(Path(self._place).name, list(repository.sizes))
            return shards, shards
        return select_files(repository, self._wanted, prefer_gguf=prefer_gguf, with_code=self._with_code)

    def _is_usable(self, repository: Repository) -> bool:
        try:
            names, weights = self._select(repository, prefer_gguf=False)
        except WorkbenchError:
            return False
        return bool(weights) and (gguf_names.is_gguf(weights[0]) or "config.json" in names)


def _split(source: str) -> tuple[str, str | None]:
    place, colon, wanted = source.rpartition(":")
    return (place, wanted) if colon and wanted and not Path(source).exists() else (source, None)
