"""Fetch models from the Hugging Face Hub. Its cache, token, mirror and offline settings apply."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from workbench.planning.sources.repository import Cached, Hub, Repository, first_bytes
from workbench.types.errors import LaunchError, innermost


class HuggingFace(Hub):
    """This Hub uses the huggingface_hub client."""

    title = "The Hub"
    cache_variable = "HF_HOME"

    @property
    def cache_folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE).expanduser().resolve()

    def cached_ids(self) -> list[str]:
        """Return the ids of the cached models, quickly enough for tab completion."""
        folders = self.cache_folder.glob("models--*/snapshots")
        return sorted(folder.parent.name.removeprefix("models--").replace("--", "/") for folder in folders)

    def cached(self) -> list[Cached]:
        repos = huggingface_hub.scan_cache_dir(self.cache_folder).repos if self.cache_folder.is_dir() else ()
        return [
            Cached(
                repo.repo_id,
                repo.repo_path,
                repo.size_on_disk + _unfinished_bytes(repo.repo_path),
                repo.last_accessed,
            )
            for repo in repos
            if repo.repo_type == "model"
        ]

    def remove(self, repo_id: str) -> None:
        cache = huggingface_hub.scan_cache_dir(self.cache_folder)
        # Blobs may be shared with other repositories, and so may a commit's hash: only the client can tell.
        [repo] = [repo for repo in cache.repos if (repo.repo_id, repo.repo_type) == (repo_id, "model")]
        only = replace(cache, repos=frozenset({repo}))
        only.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()

    def folder_of(self, repo_id: str) -> Path:
        return self.cache_folder / f"models--{repo_id.replace('/', '--')}"

    def _list(self, repo_id: str, revision: str | None, can_wait: bool) -> Repository:
        # The client's own resolving would move the cache's branch to files that are not there, and would
        # hide a lost network, which the listing then retries for half a minute.
        api = huggingface_hub.HfApi()
        commit = str(api.model_info(repo_id, revision=revision, timeout=10 if can_wait else 1).sha)
        if not re.fullmatch(r"[0-9a-f]{40}", commit):  # it becomes part of a path
            raise ValueError("the hub named no commit")
        listing = api.list_repo_tree(repo_id, revision=commit, recursive=True)
        files = [entry for entry in listing if isinstance(entry, RepoFile)]
        return _Snapshot(self, repo_id, revision or "main", commit, files)

    def _snapshots(self, repo_id: str, revision: str | None) -> list[Path]:
        root = self.folder_of(repo_id)
        refs = {
            str(ref.relative_to(root / "refs")): ref.read_text().strip()
            for ref in root.glob("refs/**/*")
            if ref.is_file()
        }
        wanted = refs.get(revision or "main", revision)
        folders = sorted(root.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        # Main may have moved on since its last whole download.
        earlier = [] if revision else [folder for folder in folders if folder.name not in refs.values()]
        return [folder for folder in folders if folder.name == wanted] + earlier

    def _explain(self, repo_id: str, revision: str | None, error: Exception) -> LaunchError:
        if isinstance(error, errors.GatedRepoError):
            return LaunchError(
                f"{repo_id} is gated.", "Accept its terms on huggingface.co, then run: hf auth login"
            )
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if revision and status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
            return LaunchError(f"{repo_id} has no revision {revision}.", "Give a branch, a tag or a commit.")
        if status in (401, 403, 404):
            return LaunchError(
                f"There is no folder {repo_id}, and the Hub has no such model that you may read "
                f"(HTTP {status}).",
                "Check the spelling; for a private model, run: hf auth login",
            )
        return LaunchError(
            f"{repo_id} is not in the cache and cannot be downloaded.",
            "Check the network and HF_HUB_OFFLINE, or launch a local folder.",
            detail=innermost(error),
        )


def _unfinished_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("blobs/*.incomplete"))


class _Snapshot(Repository):
    """This Repository is one commit of a model on the Hugging Face Hub."""

    hub: HuggingFace

    def __init__(
        self, hub: HuggingFace, repo_id: str, revision: str, commit: str, files: list[RepoFile]
    ) -> None:
        sizes = {file.path: file.size or 0 for file in files}
        self._blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        super().__init__(repo_id, hub.folder_of(repo_id) / "snapshots" / commit, sizes)
        self.hub, self._revision, self._commit = hub, revision, commit

    def find(self, name: str) -> Path | None:
        """Look among the blobs too, since a new commit mostly has the files of the one before."""
        for path in (self.folder / name, self.folder.parents[1] / "blobs" / Path(self._blobs[name]).name):
            if path.is_file():
                return None if self.is_cut_short(name, path) else path
        return None

    def mark_complete(self) -> None:
        refs = self.hub.folder_of(self.place) / "refs"
        ref = (refs / self._revision).resolve()
        with suppress(OSError):  # a shared cache may be read-only
            if self._revision != self._commit and ref.is_relative_to(refs.resolve()):
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.exists() or ref.read_text() != self._commit:
                    ref.write_text(self._commit)

    def read(self, name: str, start: int, stop: int) -> bytes:
        url = huggingface_hub.hf_hub_url(self.place, name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self.hub.explaining(self.place, None),
            get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=timeout
            ) as reply,
        ):
            hf_raise_for_status(reply)
            return first_bytes(reply.iter_bytes(), start, stop, is_range=reply.status_code == 206)

    def download(self, name: str, on_bytes: Callable[[int], None]) -> None:
        class Bar(tqdm):  # type: ignore[type-arg]
            """This progress bar reports to `on_bytes`, and prints nothing."""

            def __init__(self, **settings: Any) -> None:
                settings.update(file=io.StringIO(), disable=False)
                super().__init__(**settings)

            def display(self, msg: str | None = None, pos: int | None = None) -> None:
                on_bytes(int(self.n))

        with self.hub.explaining(self.place, None):
            huggingface_hub.hf_hub_download(
                self.place,
                name,
                revision=self._commit,
                force_download=self.find(name) is None and (self.folder / name).exists(),  # it is cut short
                tqdm_class=Bar,
            )
