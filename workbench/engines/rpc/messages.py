"""What a kernel says to its worker or to a keeper, and what they answer."""

import hashlib
from pathlib import Path

from msgspec import Struct

from workbench.types.errors import Failure
from workbench.types.events import Event
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo, EngineReport
from workbench.types.requests import AnyRequest, EngineCommand

# A kept model can outlive an upgrade, and a number that is raised by hand would be forgotten.
_PACKAGE = Path(__file__).parents[2]
_SHAPES = (Path(__file__), _PACKAGE / "__init__.py", *sorted(_PACKAGE.glob("types/*.py")))
PROTOCOL_VERSION = int(hashlib.sha256(b"".join(path.read_bytes() for path in _SHAPES)).hexdigest()[:12], 16)


class Hello(Struct, tag=True):
    """The worker's first message. Its shape never changes, so that any two versions can read it."""

    version: int


class Load(Struct, tag=True):
    plan: Plan


class Submit(Struct, tag=True):
    request: AnyRequest


class Cancel(Struct, tag=True):
    request_id: str


class Command(Struct, tag=True):
    command: EngineCommand


class Loaded(Struct, tag=True):
    info: EngineInfo


class Ended(Struct, tag=True):
    failure: Failure


class Answered(Struct, tag=True):
    request_id: str
    event: Event


class Reported(Struct, tag=True):
    report: EngineReport


class Greeting(Struct, tag=True):
    """A keeper's first message. Its shape never changes, nor does that of Stop."""

    version: int
    name: str
    source: str
    pid: int


class Stop(Struct, tag=True):
    pass


class Follow(Struct, tag=True):
    """Asks for the telemetry so far, then Kept, then all that happens."""


class Hold(Struct, tag=True):
    """This kernel uses the model, which stays while it does."""

    pid: int


class DaemonState(Struct, tag=True):
    plan: Plan
    holders: list[int]


ToServer = Load | Submit | Cancel | Command | Follow | Hold | Stop
FromServer = Answered | Reported | Hello | Loaded | Ended | Greeting | DaemonState
