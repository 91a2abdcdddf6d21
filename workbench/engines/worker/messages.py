"""What a kernel and its worker say to each other."""

from msgspec import Struct

from workbench.types.errors import Failure
from workbench.types.events import Event
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo, Report
from workbench.types.requests import Request

PROTOCOL_VERSION = 1


class Hello(Struct, tag=True):
    """The worker's first message. Its shape never changes, so that any two versions can read it."""

    version: int


class Load(Struct, tag=True):
    plan: Plan


class Submit(Struct, tag=True):
    request: Request


class Cancel(Struct, tag=True):
    request_id: str


class Loaded(Struct, tag=True):
    info: EngineInfo


class Ended(Struct, tag=True):
    failure: Failure


class Answered(Struct, tag=True):
    request_id: str
    event: Event


class Reported(Struct, tag=True):
    report: Report


ToWorker = Load | Submit | Cancel
FromWorker = Hello | Loaded | Ended | Answered | Reported
