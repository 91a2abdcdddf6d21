"""Read recorded calls from a traffic log, a batch file, a list of bodies or `endpoint.requests()`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.api.inputs.files import users_file
from workbench.server.traffic.call import ID_PREFIXES
from workbench.server.traffic.log import VERSION, is_cut
from workbench.types.checking import plain
from workbench.types.errors import InputError, suggest

_ONE_PER_LINE = (
    "Each line must be one JSON object: a call of a traffic log or a batch file, or a request's body."
)


@dataclass(frozen=True, slots=True)
class Entry:
    """An Entry is one call as it was stored. Only one that the endpoint recorded has a status."""

    place: str  # for messages, such as "Line 3 of traffic.jsonl"
    route: str
    body: Any
    id: str | None = None
    status: int | None = None
    response: Any = None  # if a later call can go on from it


def read_entries(source: object) -> Iterator[Entry]:
    """Yield the calls of any source. Raise InputError, with its place, for one that is no call."""
    if isinstance(source, str | os.PathLike):
        return _read_file(source)
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame):
        source = source.rename(columns={"route": "url", "id": "custom_id"}).to_dict("records")
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"requests must be a file's path, a list of bodies or endpoint.requests(), "
            f"not a {type(source).__name__}."
        )
    return (_entry(plain(item), f"requests[{index}]") for index, item in enumerate(source))


def _read_file(given: str | os.PathLike[str]) -> Iterator[Entry]:
    with users_file(given) as path, path.open(encoding="utf-8-sig", newline="\n") as file:
        try:
            for number, line in enumerate(file, 1):
                if not line.strip() or (not line.endswith("\n") and is_cut(line.encode())):
                    continue
                place = f"Line {number} of {path.name}"
                yield _entry(_parse(line, place), place)
        except UnicodeDecodeError:
            raise InputError(f"{given} is not text in UTF-8.", "Unpack it, or save it as UTF-8.") from None


def _parse(line: str, place: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is nested too deeply")
        raise InputError(f"{place} is not JSON ({problem}).", _ONE_PER_LINE) from None


def _entry(item: object, place: str) -> Entry:
    if not isinstance(item, dict):
        raise InputError(f"{place} is a {type(item).__name__}, not a request.", _ONE_PER_LINE)
    if "body" not in item:
        return Entry(place, _route_of(item, place), item)
    if item.get("version", VERSION) != VERSION:
        raise InputError(f"{place} has version {item['version']!r}.", "Upgrade Workbench to read it.")
    body, status = item["body"], item.get("status")
    route = item.get("url") or _route_of(body, place)
    if not isinstance(route, str) or route not in ID_PREFIXES:
        raise InputError(
            f"{place} has the url {route!r}, which is no model's route.", suggest(str(route), ID_PREFIXES)
        )
    status = status if isinstance(status, int) else None
    response = item.get("response") if route == "/v1/responses" else None
    return Entry(place, route, body, item.get("custom_id"), status, response)


def _route_of(body: object, place: str) -> str:
    """Tell a bare body's route by its fields."""
    match body:
        case {"messages": _, "system": _}:
            return "/v1/messages"
        case {"messages": _}:
            return "/v1/chat/completions"
        case {"prompt": _}:
            return "/v1/completions"
        case {"query": _, "documents": _}:
            return "/v1/rerank"
        case {"input": [dict(), *_]} | {"instructions": _} | {"max_output_tokens": _}:
            return "/v1/responses"
        case {"input": _}:
            return "/v1/embeddings"
    raise InputError(
        f"{place} has no messages, prompt, input or documents, so it is not a request.", _ONE_PER_LINE
    )
