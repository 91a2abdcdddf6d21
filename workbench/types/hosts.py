"""Recognize loopback hosts, whose traffic must bypass any proxy."""

import ipaddress
import socket
from contextlib import suppress

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def is_loopback(host: str) -> bool:
    """Return whether connecting to a host leads to this machine, as it also does for 0.0.0.0."""
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host.lower().removesuffix('.')}".endswith(".localhost")


def connectable(host: str) -> str:
    """Return the loopback address for one that means "all interfaces", which servers print as their own."""
    if (address := _address(host)) and address.is_unspecified:
        return "127.0.0.1" if address.version == 4 else "::1"
    return host


def _address(host: str) -> _Address | None:
    with suppress(OSError, ValueError):
        return ipaddress.IPv4Address(socket.inet_aton(host))  # it also reads short forms, such as 127.1
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return address.ipv4_mapped or address
    return None
