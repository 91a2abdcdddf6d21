"""`workbench.serve` starts or changes the one endpoint of this process."""

import atexit
import os
import re
import threading
from dataclasses import replace
from functools import partial
from typing import Literal

from workbench.api.commands.launch_group import LaunchGroup
from workbench.api.inputs.fetching import check_hosts
from workbench.server.config import read_config
from workbench.server.endpoint import Endpoint
from workbench.server.http import listener
from workbench.server.http.keys import resolve_key
from workbench.server.settings import Settings
from workbench.server.traffic.log import check_log
from workbench.server.traffic.reading import Entry, read_entries
from workbench.server.traffic.store import CallStore
from workbench.types.checking import check_options, one_or_several
from workbench.types.errors import InputError
from workbench.types.interrupts import uninterrupted
from workbench.types.options import ServeOptions

_endpoint: Endpoint | None = None
_changing = threading.Lock()


def _forget_in_child() -> None:
    global _changing
    _changing = threading.Lock()  # the endpoint's thread is gone, so it reads as stopped


os.register_at_fork(after_in_child=_forget_in_child)


def current() -> Endpoint | None:
    """Return the running endpoint, if there is one."""
    return _endpoint if _endpoint and _endpoint._status == "serving" else None


def recorded_calls(source: object) -> tuple[list[Entry], tuple[str, ...]]:
    """Read calls, with all that the running endpoint has answered. Return the hosts of its images too."""
    if endpoint := current():
        endpoint._catch_up()
    return list(read_entries(source)), endpoint._settings.media_hosts if endpoint else ()


def resume(stopped: Endpoint) -> bool:
    """Start a stopped endpoint again as it was, unless a later one replaced it. Return whether it runs."""
    with _changing:
        if stopped is _endpoint and not current():
            stopped._start(listener.bind(stopped._settings.host, stopped._port))
        return stopped is _endpoint


def _check_origins(given: str | list[str] | None) -> tuple[str, ...]:
    origins = tuple(origin.rstrip("/") for origin in one_or_several(given))
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z-]+://[^/\s]+", origin):
            raise InputError(
                f"{origin!r} is no origin.", "One looks like http://localhost:3000.", option="cors"
            )
    return origins


def serve(
    *,
    port: int | None = None,
    host: str | None = None,
    api_key: str | Literal[False] | None = None,
    cors: str | list[str] | None = None,
    media_hosts: str | list[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **unknown: object,
) -> Endpoint:
    """Serve the launched models over OpenAI's and Anthropic's HTTP APIs, from a background thread.

    Models that are launched later are served too. If an endpoint is running, it is returned; if an argument
    differs from its settings, it is restarted with that change.

    Args:
        port: The port to listen on. By default 8000, or a free one if that is taken.
        host: The address to listen on. By default 127.0.0.1. Any address but loopback needs a key.
        api_key: The key that clients must send. By default WORKBENCH_API_KEY, or else one that is generated
            once and stored. False turns the key off, on loopback only.
        cors: The origin of a web page that may call the endpoint, or a list of them. "*" needs a key. By
            default none may.
        media_hosts: A host from which a request may have images and videos fetched, or a list of them. By
            default nothing is fetched.
        log: A JSON Lines file to which each call is appended, with its body and its response. By default
            nothing is written to disk.
        config: A file that `Endpoint.save` wrote. Its models are planned together, launched and served. The
            other arguments override its settings.

    Returns:
        The running `Endpoint`.

    Raises:
        WorkbenchError: An argument is wrong, the named port is taken, the settings need a key, a file
            cannot be used, or a model of the config cannot be launched.

    Example:
        >>> client = workbench.serve().client()
        >>> client.chat.completions.create(model=model.name, messages=[{"role": "user", "content": "Hi"}])
    """
    arguments = {
        "port": port,
        "host": host,
        "api_key": api_key,
        "cors": cors,
        "media_hosts": media_hosts,
        "log": log,
    }
    given = {name: value for name, value in arguments.items() if value is not None} | unknown
    if config is None:
        return start(given)
    saved = read_config(config)
    models = LaunchGroup(saved.models)
    endpoint = start(saved.settings | given)
    models.launch()
    return endpoint


def start(given: dict[str, object]) -> Endpoint:
    """Start the endpoint with these arguments of `serve`, or change the running one."""
    options = check_options(ServeOptions, {name: value for name, value in given.items() if name != "api_key"})
    return uninterrupted(
        partial(_start_or_change, options, given.get("api_key"), keeps_host="host" not in given)
    )


def _settings_of(
    options: ServeOptions, api_key: object, old: Settings | None, *, keeps_host: bool
) -> Settings:
    """Check the options. Those that are left out stay as the running endpoint has them."""
    host = old.host if old and keeps_host else options.host
    key, key_place = (old.api_key, old.key_place) if old and api_key is None else resolve_key(api_key)
    origins = old.origins if old and options.cors is None else _check_origins(options.cors)
    if key is None and "*" in origins:
        raise InputError("With no key, cors='*' would let any web page use the models.", "Name the origins.")
    if key is None and not listener.resolves_to_loopback(host):
        raise InputError(f"Serving on {host} needs a key.", "Only a loopback address may go without one.")
    return Settings(
        host=host,
        api_key=key,
        key_place=key_place,
        origins=origins,
        media_hosts=old.media_hosts
        if old and options.media_hosts is None
        else check_hosts(options.media_hosts),
        log=check_log(options.log) if options.log else old.log if old else None,
        named_port=options.port or (old.named_port if old else None),
    )


def _start_or_change(options: ServeOptions, api_key: object, *, keeps_host: bool) -> Endpoint:
    global _endpoint
    with _changing:
        old = current()
        settings = _settings_of(options, api_key, old._settings if old else None, keeps_host=keeps_host)
        port = old._port if old and not options.port else options.port
        if old and (old._settings, old._port) == (settings, port):
            old._settings = replace(old._settings, named_port=settings.named_port)
            return old
        if old and port == old._port:
            listener.bind(settings.host, 0).close()  # a wrong host must not cost the running endpoint
            old.stop()
        connection = listener.bind(settings.host, port)
        if old:
            old.stop()
        _endpoint = Endpoint(connection, settings, old._calls if old else CallStore())
        return _endpoint


@atexit.register
def _flush_log() -> None:
    if endpoint := current():
        endpoint._catch_up()
