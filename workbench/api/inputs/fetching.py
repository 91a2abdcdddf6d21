"""Fetch images and videos by URL. A client of the endpoint must not reach whatever this machine can."""

import re
import time

import httpx

from workbench.types.checking import one_or_several
from workbench.types.errors import InputError, innermost
from workbench.types.hosts import is_loopback
from workbench.types.units import format_bytes

Hosts = tuple[str, ...]  # each NAME, for the scheme's own port, or NAME:PORT

_MAX_REDIRECTS = 5
_IO_TIMEOUT_S, _TOTAL_TIMEOUT_S = 10, 60


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def check_hosts(given: str | list[str] | None) -> Hosts:
    hosts = tuple(host.lower() for host in one_or_several(given))
    for host in hosts:
        if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?", host):
            raise InputError(
                f"{host!r} is no host.",
                "One looks like images.example.org, or 127.0.0.1:9000.",
                option="media_hosts",
            )
    return hosts


def fetch(url: str, hosts: Hosts | None, max_bytes: int, label: str) -> bytes:
    """Download a file, within limits of size and time.

    The URL and each redirect must be on one of `hosts`; None allows any host. `label` names the file in error
    messages.
    """
    deadline = time.monotonic() + _TOTAL_TIMEOUT_S
    try:
        target = httpx.URL(url)
        for _ in range(1 + _MAX_REDIRECTS):
            _check_listed(target, hosts, label)
            # Without compression, what is counted is what takes memory.
            headers = {"Accept-Encoding": "identity", "User-Agent": "jupyter-llm-workbench"}
            with httpx.stream(
                "GET", target, headers=headers, timeout=_IO_TIMEOUT_S, trust_env=not is_loopback(target.host)
            ) as response:
                if response.next_request is None:
                    return _read(response, max_bytes, deadline, label)
                target = response.next_request.url
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"{label} cannot be fetched.", "Check its URL.", detail=innermost(error)) from None
    raise InputError(f"{label} is redirected more than {_MAX_REDIRECTS} times.", "Check its URL.")


def _check_listed(url: httpx.URL, hosts: Hosts | None, label: str) -> None:
    name = f"[{url.host}]" if ":" in url.host else url.host
    spellings = (
        {f"{name}:{url.port}"} if url.port else {name, f"{name}:{443 if url.scheme == 'https' else 80}"}
    )
    if hosts is not None and not spellings & set(hosts):
        raise InputError(
            f"{label} is at {min(spellings, key=len)}, and nothing is fetched from there.",
            "Send its content as a data URL. Or list that host: %llm serve --media-hosts HOST",
        )


def _read(response: httpx.Response, max_bytes: int, deadline: float, label: str) -> bytes:
    if not response.is_success:
        raise InputError(f"{label} cannot be fetched (HTTP {response.status_code}).", "Check its URL.")
    file = bytearray()
    for piece in response.iter_raw():
        file += piece
        if len(file) > max_bytes:
            raise InputError(f"{label} has more than {format_bytes(max_bytes)}.", "Scale it down.")
        if time.monotonic() > deadline:
            raise InputError(
                f"{label} did not arrive within {_TOTAL_TIMEOUT_S} s.", "Send its content as a data URL."
            )
    return bytes(file)
