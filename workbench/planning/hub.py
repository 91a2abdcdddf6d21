"""Models from the Hugging Face Hub. Its cache, token, mirror and offline settings apply."""

import errno
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from tqdm import tqdm

from workbench.planning.facts import read_config, weight_files
from workbench.planning.gguf_names import is_gguf
from workbench.types.errors import LaunchError, WorkbenchError, innermost
from workbench.types.records import Progress

Selection = Callable[[list[str]], list[str]]


def download(
    repo_id: str, select: Selection, on_progress: Callable[[Progress], None]
) -> tuple[Path, list[str]]:
    """The folder and the selected files of the newest version, or of a cached one if the Hub is away."""
    on_progress(Progress("Finding the model"))
    try:
        return _download(repo_id, select, on_progress)
    except WorkbenchError:
        raise
    except Exception as error:  # the client's errors share no base with those of its HTTP library
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}", "snapshots")
        for folder in sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime):
            with suppress(WorkbenchError):
                names = select(
                    [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
                )
                if _is_whole(names):
                    return folder, names
        raise _explain(repo_id, error) from None


def _is_whole(names: list[str]) -> bool:
    return any(map(is_gguf, names)) or ("config.json" in names and bool(weight_files(names)))


def cached_ids() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def _download(
    repo_id: str, select: Selection, on_progress: Callable[[Progress], None]
) -> tuple[Path, list[str]]:
    api = huggingface_hub.HfApi()
    commit = api.resolve_revision(repo_id).resolved
    listing = api.list_repo_tree(repo_id, revision=commit, recursive=True)
    sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
    if not _is_whole(names := select(list(sizes))):
        raise LaunchError(
            f"{repo_id} has no GGUF file, and no config.json with safetensors or PyTorch weights.",
            "Choose a repository in one of these formats.",
        )
    missing = [
        n
        for n in names
        if not isinstance(huggingface_hub.try_to_load_from_cache(repo_id, n, revision=commit), str)
    ]
    total, done = sum(sizes[name] or 0 for name in missing), 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **settings: Any) -> None:
            settings.update(file=io.StringIO(), disable=False)
            super().__init__(**settings)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            on_progress(Progress("Downloading", min(total, done + int(self.n)), total or None, in_bytes=True))

    def get(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=commit, tqdm_class=Bar))

    if "config.json" in names:
        read_config(get("config.json").parent)  # refuses a model of the wrong kind before its weights come
    for name in missing:
        get(name)
        done += sizes[name] or 0
    return get(names[0]).parents[names[0].count("/")], names


def _explain(repo_id: str, error: Exception) -> LaunchError:
    if isinstance(error, errors.GatedRepoError):
        return LaunchError(
            f"{repo_id} is gated.", "Accept its terms on huggingface.co, then run: hf auth login"
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return LaunchError(
            f"There is no folder {repo_id}, and the Hub has no such model that you may read "
            f"(HTTP {error.response.status_code}).",
            "Check the spelling; for a private model, run: hf auth login",
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return LaunchError(
            f"The disk of {constants.HF_HUB_CACHE} is full.", "Free some space, or set HF_HOME."
        )
    return LaunchError(
        f"{repo_id} is not in the cache and cannot be downloaded ({innermost(error)}).",
        "Check the network and HF_HUB_OFFLINE, or launch a local folder.",
    )
