"""Write and read the TOML file that describes a service. docs/traffic.md describes the format."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from workbench.api.commands.launch_group import Attachment, Launch
from workbench.api.deployment import Deployment
from workbench.api.inputs.files import users_file, write_whole
from workbench.api.model_info import pinned_options
from workbench.server.settings import Settings
from workbench.types.checking import changed, check_options, describe, one_or_several, refuse_unknown
from workbench.types.errors import InputError
from workbench.types.options import AttachOptions, LaunchOptions, ServeOptions
from workbench.types.plan import Checkpoint

VERSION = 1
_HEADER = "# Start this service with: python -m workbench serve --config THIS_FILE\n"
_PATHS = ("source", "adapter", "draft", "python", "log")
_SECRET_FLAG = re.compile(r"--[\w-]*(?:[-_]token|[-_]key|password|secret)(?![\w-])")


@dataclass(frozen=True)
class Config:
    """A Config holds a file's arguments for `serve`, and its models."""

    settings: dict[str, object]
    models: list[Launch | Attachment]


def write_config(given: object, settings: Settings, served: list[Deployment]) -> None:
    if not served:
        raise InputError("No model is served, so there is nothing to save.", "Launch one first.")
    options = ServeOptions(
        port=settings.named_port,
        host=settings.host,
        cors=list(settings.origins) or None,
        media_hosts=list(settings.media_hosts) or None,
        log=str(settings.log) if settings.log else None,
    )
    head = {"version": VERSION, **changed(options)} | ({} if settings.api_key else {"api_key": False})
    with users_file(given) as path:
        folder = path.absolute().parent
        # Each model is written apart, since the library would put short ones on one line.
        models = [
            {"models": _relative(_entry_of(deployment), folder)}
            for deployment in served
            if deployment.has_own_engine
        ]
        try:
            tables = [tomli_w.dumps(model).replace("[models]", "[[models]]", 1) for model in models]
        except TypeError as error:
            raise InputError(
                f"An option cannot be written as TOML ({error}).", "Launch without it."
            ) from None
        write_whole(path, _HEADER + "\n".join([tomli_w.dumps(_relative(head, folder)), *tables]))


def read_config(given: object) -> Config:
    with users_file(given) as path:
        try:
            content = tomllib.loads(path.read_text("utf-8-sig"))
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(
                f"{given} is not TOML in UTF-8 ({error}).", "endpoint.save() writes one."
            ) from None
        folder = path.absolute().parent
    with _naming(str(given)):
        if (version := content.get("version", VERSION)) != VERSION:
            raise InputError(f"It has version {version!r}.", "Upgrade Workbench to read it.")
        refuse_unknown(content, ["version", *describe(ServeOptions), "api_key", "models"])
        entries = content.get("models")
        if not (entries and isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
            raise InputError("It lists no models.", "Give each a table [[models]] with a source.")
        if content.get("api_key", False) is not False:
            raise InputError("api_key can only be false here.", "Give a key in WORKBENCH_API_KEY.")
        settings = _absolute(
            {name: content[name] for name in describe(ServeOptions) if name in content}, folder
        )
        check_options(ServeOptions, settings)
    models = []
    for number, entry in enumerate(entries, 1):
        with _naming(f"{given}, model {number}"):
            models.append(_model_of(_absolute(entry, folder)))
    return Config(settings | ({"api_key": False} if "api_key" in content else {}), models)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error.cause}", error.remedy) from None


def _entry_of(deployment: Deployment) -> dict[str, Any]:
    plan, name = deployment.plan, deployment.name
    if plan.live_model:
        raise InputError(
            f"{name} is a model object, which cannot be saved in a config.",
            "Write it and its tokenizer to a folder with save_pretrained(), and launch that. "
            "Or stop it first.",
        )
    if remote := plan.remote:
        variable = re.sub(r"[^A-Z0-9]+", "_", f"WORKBENCH_KEY_{name.upper()}")
        key = {"api_key_from": variable} if remote.address.api_key else {}
        return {"name": name, "url": remote.address.url, "model": remote.model} | key | changed(plan.options)
    if secret := _SECRET_FLAG.search(" ".join(one_or_several(plan.options.engine_arg))):
        raise InputError(
            f"The engine_arg of {name} has {secret[0]}, and no secret is saved.",
            "Launch it without that, and give the secret in the environment.",
        )
    options = pinned_options(plan)
    options.pop("keep", None)  # a service ends its models with it
    adapters = {each.name: _pinned(each.plan.adapter) for each in deployment.adapters if each.plan.adapter}
    return (
        {"name": name, "source": plan.checkpoint.source}
        | options
        | ({"adapters": adapters} if adapters else {})
    )


def _pinned(adapter: Checkpoint) -> str:
    is_on_hub = adapter.commit and not Path(adapter.source).is_absolute()
    return f"https://huggingface.co/{adapter.source}/tree/{adapter.commit}" if is_on_hub else adapter.source


def _model_of(entry: dict[str, Any]) -> Launch | Attachment:
    if "url" in entry:
        refuse_unknown(entry, ["url", "api_key_from", *describe(AttachOptions)])
        url, variable = entry.pop("url"), entry.pop("api_key_from", None)
        if variable is not None and not os.environ.get(str(variable)):
            raise InputError(
                "api_key_from names a variable that is not set.", f"Put the key of {url} into it."
            )
        check_options(AttachOptions, entry)
        return Attachment(url, entry | {"api_key": variable and os.environ[str(variable)]})
    refuse_unknown(entry, ["source", "url", "adapters", *describe(LaunchOptions)])
    if not isinstance(adapters := entry.pop("adapters", {}), dict):
        raise InputError("adapters must be a table of names and their sources.")
    if not isinstance(source := entry.pop("source", None), str):
        raise InputError(
            "It has no source.", "Give a Hub id or a path as source, or a server's address as url."
        )
    check_options(
        LaunchOptions, {name: value for name, value in entry.items() if name not in ("device", "hosts")}
    )
    return Launch(source, entry, adapters)


def _relative(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write the paths within the config's folder from there, so that the folder can be moved."""
    return _with_paths(
        entry,
        lambda _, text: f"./{Path(text).relative_to(folder)}" if Path(text).is_relative_to(folder) else text,
    )


def _absolute(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Read relative paths from the config's folder. Without a dot, a source may also be a Hub id."""

    def resolve(name: str, text: str) -> str:
        is_path = name == "log" or text.startswith(".") or (folder / text).exists()
        return str(folder / text) if text and is_path and not text.startswith("~") else text

    return _with_paths(entry, resolve)


def _with_paths(entry: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    changed_paths: dict[str, Any] = {
        name: change(name, entry[name]) for name in _PATHS if isinstance(entry.get(name), str)
    }
    if isinstance(adapters := entry.get("adapters"), dict):
        changed_paths["adapters"] = {
            name: change("adapter", str(source)) for name, source in adapters.items()
        }
    return entry | changed_paths
