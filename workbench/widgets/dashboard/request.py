"""Describe the selected request: where its time went, what the cache had, and what it generated."""

import codecs
import json
from bisect import bisect_right
from typing import Any

from workbench.api.records.snapshots import Snapshot
from workbench.api.tasks.answer_start import common_length
from workbench.types.records import RequestRecord, Trace
from workbench.widgets.dashboard.lanes import NUM_COLORS, outcome

_MAX_CHARS = 12_000  # of each part
_EXCERPT_TOKENS = 8


def progress(record: RequestRecord, snapshot: Snapshot) -> dict[str, Any]:
    """Return a request's phase times, its token counts, and its raw and parsed output."""
    trace = snapshot.traces.get(record.request_id) or Trace()
    is_final = not snapshot.is_past or record.finished
    raw = b"".join(trace.output if is_final else trace.output[: record.completion_tokens]).decode(
        errors="replace"
    )
    calls = "\n".join(f"{call.name}({call.arguments})" for call in trace.calls)
    parsed = {"Reasoning": trace.reasoning, "Text": trace.text, "Calls": calls, "Error": trace.error}
    return {
        "id": record.request_id,
        "number": record.number,
        "color": record.number % NUM_COLORS,
        "origin": record.origin,
        "phase": outcome(record),
        "open": not record.finished,
        "seconds": [(phase, round(s, 4)) for phase, s in record.seconds_by_phase(snapshot.time).items()],
        "prompt": record.prompt_tokens,
        "cached": record.cached_tokens,
        "output": record.completion_tokens,
        "raw": _elide(raw) if trace.prompt and record.completion_tokens is not None else None,
        "parsed": [(label, _elide(text)) for label, text in parsed.items() if text and is_final],
    }


def prompt(
    record: RequestRecord, snapshot: Snapshot, block_tokens: int, *, is_recorded: bool
) -> dict[str, Any]:
    """Return a request's prompt in parts, with a note that explains its prefix cache hit.

    The parts are "cached", "same" (as in an earlier prompt, but computed), "differs" (the first token that
    differs) and "new".
    """
    trace = snapshot.traces.get(record.request_id)
    if trace and trace.sent:
        body = json.dumps(json.loads(trace.sent), ensure_ascii=False, indent=1)
        return {
            "parts": [("new", _elide(body))],
            "note": "This is what was sent. The server applies the template.",
        }
    if not (trace and trace.prompt):
        why = (
            "Its text has made way for newer requests." if is_recorded else "Recording is off (--no-record)."
        )
        return {"parts": [], "note": why}
    tokens, cached = trace.prompt, record.cached_tokens or 0
    if not block_tokens:  # it embeds or ranks
        return {"parts": _parts(tokens, {"new": len(tokens)}), "note": ""}
    if record.admitted is None:
        return {
            "parts": _parts(tokens, {"new": len(tokens)}),
            "note": "It has not been looked up in the cache.",
        }
    other, theirs, common = _nearest(record, tokens, snapshot)
    if other is None or common < cached:
        note = (
            "No recorded prompt comes nearer than the cached part."
            if cached
            else "No recorded prompt begins so."
        )
        return {"parts": _parts(tokens, {"cached": cached, "new": len(tokens)}), "note": note}
    differs = common < min(len(tokens), len(theirs))
    found = {
        "parts": _parts(
            tokens, {"cached": cached, "same": common, "differs": common + differs, "new": len(tokens)}
        ),
        "note": _explain(other, common, cached, len(tokens), block_tokens, differs=differs),
    }
    sides = {f"#{record.number} has": tokens, f"#{other.number} had": theirs} if differs else {}
    return found | {"excerpts": [(label, _around(side, common)) for label, side in sides.items()]}


def _around(tokens: list[bytes], position: int) -> list[tuple[str, str]]:
    start = max(0, position - _EXCERPT_TOKENS)
    near, at = tokens[start : position + _EXCERPT_TOKENS], position - start
    return _parts(near, {"before": at, "differs": at + 1, "new": len(near)})


def _nearest(
    record: RequestRecord, tokens: list[bytes], snapshot: Snapshot
) -> tuple[RequestRecord | None, list[bytes], int]:
    """Return the latest earlier request with the longest common prefix, its tokens, and that length."""
    best: tuple[RequestRecord | None, list[bytes], int] = (None, [], 0)
    admitted = record.admitted or 0
    for other in sorted(snapshot.requests, key=lambda other: (other.admitted or 0, other.number)):
        trace = snapshot.traces.get(other.request_id)
        if trace and other.admitted and (other.admitted, other.number) < (admitted, record.number):
            theirs = trace.prompt + trace.output[: bisect_right(trace.times, admitted)]
            if (common := common_length(tokens, theirs)) >= max(1, best[2]):
                best = (other, theirs, common)
    return best


def _explain(
    other: RequestRecord, common: int, cached: int, length: int, block_tokens: int, *, differs: bool
) -> str:
    who = f"#{other.number}" + (" (the self-test)" if other.origin == "trial" else "")
    if differs:
        likeness = f"The nearest earlier prompt is that of {who}. They part at token {common + 1:,}."
    elif common == length:
        likeness = f"{who} began with this whole prompt."
    else:
        likeness = f"It continues {who}, which ended after {common:,} tokens."
    if common - cached > block_tokens:
        return f"{likeness} {common - cached:,} equal tokens were evicted or not reusable."
    if common > cached:
        last = ", and a prompt's last token is always computed" if common == length else ""
        return f"{likeness} The cache is reused in blocks of {block_tokens} tokens{last}."
    return likeness


def _parts(tokens: list[bytes], ends: dict[str, int]) -> list[tuple[str, str]]:
    """Decode the tokens into labeled parts. `ends` maps each label to the position where its part ends."""
    decoder, start, parts = codecs.getincrementaldecoder("utf-8")("replace"), 0, []
    for kind, end in ends.items():
        if text := decoder.decode(b"".join(tokens[start:end]), final=end >= len(tokens)):
            parts.append((kind, _elide(text)))
        start = end
    return parts


def _elide(text: str) -> str:
    if len(text) <= _MAX_CHARS:
        return text
    gap = f"\n[… {len(text) - _MAX_CHARS:,} characters; model.requests(texts=True) has them …]\n"
    return text[: _MAX_CHARS // 2] + gap + text[-_MAX_CHARS // 2 :]
