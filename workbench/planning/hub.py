"""Models from the Hugging Face Hub. Its cache, token, mirror and offline settings apply."""

import errno
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from tqdm import tqdm

from workbench.planning.facts import model_files, read_config, weight_files
from workbench.types.errors import LaunchError, WorkbenchError, innermost
from workbench.types.records import Progress


def download(repo_id: str, on_progress: Callable[[Progress], None]) -> Path:
    """The folder of the newest version, or of the cached one when the Hub cannot be reached."""
    on_progress(Progress("Finding the model"))
    try:
        return _download(repo_id, on_progress)
    except WorkbenchError:
        raise
    except Exception as error:  # the client's errors share no base with those of its HTTP library
        cached = huggingface_hub.try_to_load_from_cache(repo_id, "config.json")
        if isinstance(cached, str) and weight_files([path.name for path in Path(cached).parent.iterdir()]):
            return Path(cached).parent
        raise _explain(repo_id, error) from None


def cached_ids() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def _download(repo_id: str, on_progress: Callable[[Progress], None]) -> Path:
    api = huggingface_hub.HfApi()
    commit = api.resolve_revision(repo_id).resolved
    listing = api.list_repo_tree(repo_id, revision=commit)
    sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
    if "config.json" not in sizes or not weight_files(list(sizes)):
        raise LaunchError(
            f"{repo_id} has no config.json with safetensors or PyTorch weights.",
            "Choose a repository in the transformers format.",
        )
    names = model_files(list(sizes))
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

    folder = get("config.json").parent
    read_config(folder)  # refuses a model of the wrong kind before its weights are fetched
    for name in missing:
        get(name)
        done += sizes[name] or 0
    return folder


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
