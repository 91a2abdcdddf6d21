"""This process is the Ray driver of one replica.

To the kernel it is a worker, whose bytes it carries to an actor and back. As a process of its own it keeps
Ray out of the kernel, whose user may have a Ray session too. And Ray ends an actor with its driver.
"""

import os
import socket
import sys
import threading
import time
from typing import Any

import msgspec

from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import frame
from workbench.engines.worker.client import thread_settings
from workbench.engines.worker.parent_watch import end_group, end_with_parent
from workbench.types.errors import Failure, LaunchError, UnavailableError, WorkbenchError, innermost
from workbench.types.options import LaunchOptions
from workbench.types.records import EngineReport, Progress

_PIECE_BYTES = 1 << 20
_GPU_CPUS = 4  # at most, beside a GPU


def _actor_class() -> type:
    class WorkbenchReplica:
        """This actor hosts one worker.

        It is pickled by value, so it can report a node that lacks Workbench.
        """

        def open(self, version: int, piece_bytes: int) -> tuple[str, str | None]:
            import importlib
            import socket

            try:
                node = importlib.import_module("workbench.entrypoints.ray_node")
            except ImportError as error:
                return socket.gethostname(), f"cannot import Workbench ({error})"
            if version != node.PROTOCOL_VERSION:
                return socket.gethostname(), "has another version of Workbench"
            self._connection, self._piece_bytes = node.open_worker(), piece_bytes
            return socket.gethostname(), None

        def write(self, data: bytes) -> None:
            self._connection.sendall(data)

        def read(self) -> Any:
            return self._connection.recv(self._piece_bytes)

    return WorkbenchReplica


class _Driver:
    """The driver starts one actor, and relays bytes between it and the kernel."""

    def __init__(
        self, connection: socket.socket, options: LaunchOptions, timeout_s: float, *, is_first: bool
    ) -> None:
        self._connection, self._options, self._is_first = connection, options, is_first
        self._timeout_s, self._node = timeout_s, "its node"

    def run(self) -> None:
        self._send(messages.Reported(EngineReport(progress=Progress("Connecting to Ray"))))
        import ray

        self._ray: Any = ray
        self._connect()
        actor = self._start_actor()
        threading.Thread(target=self._forward_to_actor, args=(actor,), daemon=True).start()
        unsent = b""
        try:
            while data := ray.get(actor.read.remote()):
                unsent = self._send_whole_frames(unsent + data)
        except ray.exceptions.RayError as error:
            raise UnavailableError(
                f"The actor on {self._node} has died, or its node has.", detail=innermost(error)
            ) from None

    def end(self, error: WorkbenchError) -> None:
        self._send(messages.Ended(Failure.of(error)))

    def _connect(self) -> None:
        remedy = (
            "Give the address that `ray start --head` printed, or ray://HOST:10001 from outside the cluster."
        )
        cause = f"No Ray cluster answers at {self._options.ray}."

        def give_up() -> None:
            self.end(LaunchError(cause, remedy))
            end_group()

        (timer := threading.Timer(self._timeout_s, give_up)).start()  # Ray would try for many minutes
        try:
            self._ray.init(address=self._options.ray, logging_level="warning")
        except Exception as error:
            raise LaunchError(
                f"The Ray cluster at {self._options.ray} cannot be used.", remedy, detail=innermost(error)
            ) from None
        finally:
            timer.cancel()

    def _start_actor(self) -> Any:
        ray, options, count = self._ray, self._options, self._options.replicas or 1
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wants_gpus = options.device != "cpu" and (options.device or any(node.get("GPU") for node in nodes))
        num_gpus = options.num_parts if wants_gpus else 0

        def places(num_cpus: int) -> int:
            by_kind = (
                (node.get("CPU", 0) // num_cpus, node.get("GPU", 0) // num_gpus if num_gpus else count)
                for node in nodes
            )
            return int(sum(map(min, by_kind)))

        most = _GPU_CPUS if num_gpus else int(max(node.get("CPU", 1) for node in nodes))
        num_cpus = options.threads or next((n for n in range(most, 0, -1) if places(n) >= count), 1)
        wanted = f"{num_cpus} CPU{'s' if num_cpus > 1 else ''}"
        if num_gpus:
            wanted += f" and {num_gpus} GPU{'s' if num_gpus > 1 else ''}"
        if places(num_cpus) < count and self._is_first:  # later, a lost node may come back
            raise LaunchError(
                f"The cluster has room for {places(num_cpus)} of the {count} replicas, with {wanted} each.",
                "Lower --replicas or --threads, or add a node.",
            )
        settings = {
            "num_cpus": num_cpus,
            "num_gpus": num_gpus,
            "runtime_env": {"env_vars": thread_settings(num_cpus)},
        }
        actor = (
            ray.remote(_actor_class())
            .options(max_concurrency=2, scheduling_strategy="SPREAD", **settings)
            .remote()
        )
        self._send(messages.Reported(EngineReport(progress=Progress(f"Waiting for {wanted} of the cluster"))))
        if self._is_first and not ray.wait([actor.__ray_ready__.remote()], timeout=self._timeout_s)[0]:
            raise LaunchError(
                f"Other work holds the cluster: no node had {wanted} free within {self._timeout_s:.0f} s.",
                "Stop some of it, or launch this and your other models there with fewer --threads.",
            )
        self._node, problem = ray.get(actor.open.remote(messages.PROTOCOL_VERSION, _PIECE_BYTES))
        if problem:
            raise LaunchError(
                f"The Ray node {self._node} {problem}.",
                "Install this version in the Python that runs Ray on every node.",
            )
        return actor

    def _forward_to_actor(self, actor: Any) -> None:
        """Forward the kernel's bytes to the actor, one write at a time, which keeps their order."""
        try:
            while data := self._connection.recv(_PIECE_BYTES):
                self._ray.get(actor.write.remote(data))
        except self._ray.exceptions.RayError:
            time.sleep(5)  # the reading thread reports why
        finally:
            end_group()

    def _send_whole_frames(self, data: bytes) -> bytes:
        """Send the complete frames in `data` to the kernel, and return the rest.

        After half a frame, the kernel could not read a message that the actor has died.
        """
        end = 0
        while end + 4 <= len(data) and (stop := end + 4 + int.from_bytes(data[end : end + 4], "big")) <= len(
            data
        ):
            end = stop
        self._connection.sendall(data[:end])
        return data[end:]

    def _send(self, message: messages.FromServer) -> None:
        self._connection.sendall(frame(message))


def main() -> None:
    parent_pid, descriptor, options, timeout_s, is_first = sys.argv[1:]
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    threading.Thread(target=end_with_parent, args=(int(parent_pid),), daemon=True).start()
    driver = _Driver(
        connection,
        msgspec.json.decode(options, type=LaunchOptions),
        float(timeout_s),
        is_first=is_first == "first",
    )
    try:
        driver.run()
    except WorkbenchError as error:
        driver.end(error)
    except Exception as error:
        driver.end(UnavailableError("Ray could not run the replica.", detail=innermost(error)))
    end_group()
