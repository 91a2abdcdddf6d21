"""ServerEngine is the public base class with which another package adds a kind of server as an engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.types.plan import Plan


@dataclass(frozen=True, kw_only=True)
class ServerLaunch:
    """A ServerLaunch holds what a ServerEngine needs to start its server for one model.

    Workbench creates it, and passes it to `ServerEngine.command` and `ServerEngine.environment`.

    Attributes:
        python: The interpreter that has the server installed.
        path: The model's folder, or its GGUF file.
        name: The model's name in Workbench.
        port: A free port, which the server must bind on 127.0.0.1.
        api_key: The key that Workbench sends as a bearer token. Every user can read a command line, so pass
            it in a variable or in a file in `folder`.
        folder: A temporary folder that only this user can read. It is removed when the server ends.
        options: The launch options that the user set for the engine, by name. `adapter` is a local path.
    """

    python: str
    path: str
    name: str
    port: int
    api_key: str
    folder: str
    options: Mapping[str, Any]
    _plan: Plan


class ServerEngine(ABC):
    """A ServerEngine says how to start one kind of OpenAI-compatible server.

    Subclass it, implement `command`, and name the subclass in an entry point of the group
    `workbench.engines`. The entry point's name becomes the engine's name. The class is instantiated with no
    arguments. Workbench starts the server, logs its output, restarts it, and ends it with the model.

    The server must answer /health with 200 once it is ready, and stream on OpenAI's routes under /v1. If it
    exits before it is ready, the launch raises LaunchError with the cause from its log.

    The class attributes `module`, `requirements`, `options`, `reads_gguf` and `stages` describe the server.
    All are optional.
    """

    module: ClassVar[str | None] = None
    """This module must be importable for the server to run."""

    requirements: ClassVar[Sequence[str]] = ()
    """`%llm install` puts these requirements into an environment of the server's own."""

    options: ClassVar[Sequence[str]] = ()
    """`command` honors these launch options.

    Other engine options, except python and engine_arg, are refused.
    """

    reads_gguf: ClassVar[bool] = False
    """If this is true, the server takes a GGUF file in place of a folder in the transformers format."""

    stages: ClassVar[Mapping[str, str]] = {}
    """This maps a regular expression for a line of the server's log to the progress bar's new label."""

    _socket_name: ClassVar[str | None] = None  # in the launch's folder, in place of the port

    @abstractmethod
    def command(self, launch: ServerLaunch) -> list[str]:
        """Return the command that starts the server, as a list of arguments.

        The user's `engine_arg` is appended to it.

        Args:
            launch: The interpreter, model, port, key and options of this launch.
        """

    def environment(self, launch: ServerLaunch) -> dict[str, str]:
        """Return the environment variables to set for the server, on top of the inherited ones.

        Args:
            launch: The same object that `command` gets.
        """
        return {}
