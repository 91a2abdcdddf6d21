"""Fetch a wheel from one package index alone. pip would also take one of that name from its other indexes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from html import unescape
from pathlib import Path

import httpx
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from workbench.types.errors import LaunchError, innermost
from workbench.types.records import Progress

_TIMEOUT_S = 15


def find(index: str, requirement: Requirement) -> httpx.URL | None:
    """Return the address of the index's newest wheel that meets the requirement, and runs on this Python."""
    with _get(f"{index}/{requirement.name}/", may_lack=True) as page:
        page.read()
    supported, found = set(sys_tags()), {}
    for link in re.findall(r'href="([^"]+)"', page.text if page.is_success else ""):
        url = page.url.join(unescape(link))
        with suppress(InvalidWheelFilename):
            _, version, _, tags = parse_wheel_filename(Path(url.path).name)
            if version in requirement.specifier and tags & supported:
                found[version] = url
    return found[max(found)] if found else None


def download(url: httpx.URL, folder: Path, on_progress: Callable[[Progress], None]) -> Path:
    path = folder / Path(url.path).name
    with _get(url) as response, path.open("wb") as file:
        total = int(response.headers.get("Content-Length", 0)) or None
        for piece in response.iter_bytes():
            file.write(piece)
            on_progress(Progress("Downloading", file.tell(), total, in_bytes=True))
    return path


@contextmanager
def _get(url: httpx.URL | str, *, may_lack: bool = False) -> Iterator[httpx.Response]:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT_S) as response:
            yield response if may_lack and response.status_code == 404 else response.raise_for_status()
    except httpx.HTTPError as error:
        reason = innermost(error).partition(" for url")[0]
        raise LaunchError(f"No wheel could be fetched from {httpx.URL(url).host} ({reason}).") from None
