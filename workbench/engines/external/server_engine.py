"""How to start one kind of server. This is the public base for engines that other packages add."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.types.plan import Plan


@dataclass(frozen=True, kw_only=True)
class ServerLaunch:
    python: str  # the interpreter that has the server
    path: str  # the model's folder, or its GGUF file
    name: str
    port: int  # a free one, to be bound on 127.0.0.1
    api_key: str
    folder: str  # only this user can read it, and it goes with the server
    options: Mapping[str, Any]  # the launch options that the user gave
    _plan: Plan


class ServerEngine(ABC):
    """Subclass it, and name the subclass in an entry point of the group `workbench.engines`.

    The server must answer /health with 200 once it is ready, and stream on OpenAI's routes under /v1.
    """

    module: ClassVar[str | None] = None
    """What must be importable for it to run."""

    requirements: ClassVar[Sequence[str]] = ()
    """What `%llm install` puts into an environment of its own."""

    options: ClassVar[Sequence[str]] = ()
    """The launch options that `command` honours, besides python and engine_arg. Others are refused."""

    reads_gguf: ClassVar[bool] = False
    """Whether it takes a GGUF file in place of a folder in the transformers format."""

    stages: ClassVar[Mapping[str, str]] = {}
    """A pattern in its log, and what the progress bar then says."""

    _socket_name: ClassVar[str | None] = None  # in the launch's folder, in place of the port

    @abstractmethod
    def command(self, launch: ServerLaunch) -> list[str]:
        """The command line. The user's engine_arg is appended to it."""

    def environment(self, launch: ServerLaunch) -> dict[str, str]:
        """Variables to set for it."""
        return {}
