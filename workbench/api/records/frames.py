"""Turn telemetry into DataFrames, with the same columns and types on every engine."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple, fields

from workbench.types.records import RequestRecord, StepRecord, Trace

if TYPE_CHECKING:
    import pandas as pd

_TIMES = ("submitted", "admitted", "first_token", "finished", "started")
_DTYPES: dict[object, str] = {int: "int64", int | None: "Int64", float: "float64", float | None: "float64"}


def requests_frame(records: list[RequestRecord], traces: dict[str, Trace] | None = None) -> "pd.DataFrame":
    """Build the frame of `Model.requests`. With `traces`, add the prompt and output columns."""
    import pandas as pd

    records, now = sorted(records, key=lambda record: record.submitted), time.time()
    frame = _frame(RequestRecord, records).drop(columns="phases")
    for column, end in {"first_token_s": "first_token", "latency_s": "finished"}.items():
        frame[column] = (frame[end] - frame["submitted"]).dt.total_seconds()
    spent = [record.seconds_by_phase(now) for record in records]
    for phase in ("queued", "encoding", "prefill", "decode", "preempted"):
        # A server does not report how the wait for its first token splits into phases.
        times = [s.get(phase, None if "sent" in s and phase != "decode" else 0) for s in spent]
        frame[f"{phase}_s"] = pd.Series(times, dtype=float)
    if traces is not None:
        texts = [texts_of(traces.get(record.request_id)) for record in records]
        frame[["prompt", "output"]] = pd.DataFrame(texts, columns=["prompt", "output"], dtype=object)
    return frame


def steps_frame(records: list[StepRecord]) -> "pd.DataFrame":
    return _frame(StepRecord, records)


def texts_of(trace: Trace | None) -> tuple[str | None, str | None]:
    """Return a request's prompt and output, as far as they were recorded."""
    if trace and trace.prompt:
        return b"".join(trace.prompt).decode(errors="replace"), b"".join(trace.output).decode(
            errors="replace"
        )
    return (trace.sent, trace.reasoning + trace.text) if trace and trace.sent else (None, None)


def _frame(kind: type[Struct], records: Sequence[Struct]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(map(astuple, records), columns=list(kind.__struct_fields__), dtype=object)
    frame = frame.astype({field.name: _DTYPES.get(field.type, "object") for field in fields(kind)})
    for column in frame.columns.intersection(list(_TIMES)):
        frame[column] = pd.to_datetime(frame[column], unit="s", utc=True).dt.as_unit("us")
    return frame
