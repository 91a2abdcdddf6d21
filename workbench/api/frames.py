"""Telemetry as DataFrames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple

from workbench.types.records import RequestRecord, StepRecord

if TYPE_CHECKING:
    import pandas as pd


def requests_frame(records: list[RequestRecord]) -> "pd.DataFrame":
    records = sorted(records, key=lambda record: record.submitted)
    frame = _frame(RequestRecord, records, times=["submitted", "admitted", "first_token", "finished"])
    return frame.assign(first_token_s=(frame["first_token"] - frame["submitted"]).dt.total_seconds())


def steps_frame(records: list[StepRecord]) -> "pd.DataFrame":
    return _frame(StepRecord, records, times=["started"])


def _frame(kind: type[Struct], records: Sequence[Struct], times: list[str]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(map(astuple, records), columns=list(kind.__struct_fields__))
    for column in times:
        frame[column] = pd.to_datetime(frame[column].astype(float), unit="s", utc=True)
    return frame
