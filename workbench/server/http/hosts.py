"""Decide which Host headers an endpoint without a key answers.

A web page can point its own name at 127.0.0.1, and then read what a loopback server says. Its requests still
carry that name.
"""

import os
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from workbench.types.hosts import is_loopback

_OF_CONTAINERS = ("host.docker.internal", "host.containers.internal")  # nobody can register these


class TrustedHosts:
    """TrustedHosts holds the names of this machine, and those that the user or JupyterHub has chosen."""

    def __init__(self, host: str, origins: tuple[str, ...]) -> None:
        of_the_hub = (os.environ.get(name, "") for name in ("JUPYTERHUB_PUBLIC_URL", "JUPYTERHUB_HOST"))
        self._names = {*map(_name_in, (f"//{host}", *origins, *of_the_hub)), *_OF_CONTAINERS} - {""}
        self._hub_prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")

    def admits(self, headers: Headers) -> bool:
        name = _name_in(f"//{headers.get('host', 'localhost')}")  # only HTTP/1.0 may have none
        # Most hubs do not tell a kernel their public name, which their proxy passes on.
        is_proxied = self._hub_prefix and headers.get("x-forwarded-context", "").startswith(self._hub_prefix)
        return bool(is_proxied) or name in self._names or is_loopback(name)


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""
