"""Show recorded calls: as a DataFrame, as a line in a terminal, and in the endpoint's panel."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from workbench.api import running
from workbench.api.records.frames import texts_of
from workbench.render.page import printable
from workbench.server.traffic.call import Call
from workbench.types.errors import UnknownModelError

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("id", "request_id", "time", "route", "model", "status", "error", "body", "response", "latency_s")
_SHOWN_CHARS = 20_000
_ROW_CHARS = 200
_TEXT_FIELDS = ("reasoning_content", "thinking", "content", "text")
_NESTED_FIELDS = ("choices", "message", "output", "tool_calls", "function")


def calls_frame(calls: list[Call]) -> "pd.DataFrame":
    import pandas as pd

    rows = [[getattr(call, name) for name in _COLUMNS] for call in sorted(calls, key=lambda call: call.time)]
    frame = pd.DataFrame(rows, columns=_COLUMNS, dtype=object)
    frame = frame.astype({"status": "int64", "time": float, "latency_s": float})
    return frame.assign(time=pd.to_datetime(frame["time"], unit="s", utc=True).dt.as_unit("us"))


def terminal_line(call: Call) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(call.time))
    words = (when, call.status, call.route, call.model or "-", f"{call.latency_s:.3f}s", call.id, call.error)
    return printable(" ".join(" ".join(str(word) for word in words if word).split()))


def row_of(call: Call) -> dict[str, Any]:
    fields = {name: getattr(call, name) for name in ("id", "time", "route", "model", "status", "latency_s")}
    return fields | {"error": _shortened(call.error or "", _ROW_CHARS)}


def details_of(call: Call) -> dict[str, Any]:
    """Return what the panel shows of a selected call."""
    body = call.body
    text = body if isinstance(body, str | None) else json.dumps(body, indent=2, ensure_ascii=False)
    return {
        "id": call.id,
        "model": call.model,
        "error": _shortened(call.error or ""),
        "body": _shortened(text or ""),
        "prompt": _shortened(_prompt_of(call) or ""),
        "answer": answer_text(call.response),
        "canReplay": isinstance(body, dict),
    }


def answer_text(response: object) -> str:
    """Return the words and tool calls of a response of any protocol, or else its JSON."""
    if not isinstance(response, dict) or response.get("error"):
        return ""
    if response.keys() & {"choices", "output", "content"}:
        return _shortened("\n".join(_texts_in(response)))
    return _shortened(json.dumps(response.get("results", response.get("data", response)), ensure_ascii=False))


def _texts_in(value: object) -> list[str]:
    match value:
        case str():
            return [value] if value else []
        case list():
            return [text for item in value for text in _texts_in(item)]
        case {"name": name, "arguments": given} | {"name": name, "input": given}:
            return [f"{name}({given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)})"]
        case dict():
            return _texts_in([value.get(name) for name in (*_TEXT_FIELDS, *_NESTED_FIELDS)])
    return []


def _prompt_of(call: Call) -> str | None:
    with suppress(UnknownModelError):
        return texts_of(running.find_exactly(call.model or "").telemetry.traces().get(call.request_id or ""))[
            0
        ]
    return None


def _shortened(text: str, limit: int = _SHOWN_CHARS) -> str:
    """Keep a long text's start and end, and replace half a surrogate pair, which no page can be sent."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-limit // 2 :]}"
    return text.encode(errors="replace").decode()
