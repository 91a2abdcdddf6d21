"""Spread one model's layers over several machines, with mlx-lm's pipelining on MLX's ring backend.

Every rank must make the same calls in the same order. So rank 0 alone has a scheduler, and broadcasts each
call to its Forward.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import IO, Any

import mlx.core as mx
import msgspec
from msgspec import Struct

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import Slots
from workbench.engines.child import remote_entrypoint_command
from workbench.engines.runners.mlx.forward import Forward
from workbench.types.errors import LaunchError
from workbench.types.plan import Plan

READY = "workbench: ready to join"


class Start(Struct):
    """Rank 0 sends this to start another rank."""

    plan: Plan
    rank: int
    ring: list[list[str]]


class RankChunk(Struct, array_like=True):
    """A RankChunk holds the fields of a Chunk that Forward reads."""

    block_table: tuple[int, ...]
    token_ids: list[int]
    end: int
    num_logits: int

    @property
    def logit_positions(self) -> range:
        return range(self.end - self.num_logits, self.end)


def write(pipe: IO[bytes], message: object) -> None:
    pipe.write(msgspec.json.encode(message) + b"\n")
    pipe.flush()


def join(ring: list[list[str]], rank: int) -> Any:
    """Join the ring as `rank`, and return MLX's distributed group."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(json.dumps(ring))
        file.flush()
        os.environ |= {"MLX_HOSTFILE": file.name, "MLX_RANK": str(rank)}
        return mx.distributed.init(strict=True, backend="ring")


class Eager:
    """Eager wraps a model, and evaluates each forward pass at once.

    Left lazy, the ranks could send and receive the passes of one step in different orders.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *arguments: Any, **options: Any) -> mx.array:
        logits: mx.array = self._model(*arguments, **options)
        mx.eval(logits)
        return logits


class _Follower:
    """A follower is the process of one other rank.

    It exits when its input closes, and so with this process.
    """

    def __init__(self, host: str, log: Callable[[str], None]) -> None:
        self.host, self._log = host, log
        command = remote_entrypoint_command("mlx_rank")
        if host != "127.0.0.1":
            command = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", host, shlex.join(command)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._last: deque[str] = deque(["it said nothing"], maxlen=1)

    def send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # its output shows why
            write(self._process.stdin, message)

    def await_ready(self) -> None:
        if READY not in self._lines():
            raise LaunchError(
                f"The host {self.host} cannot take part.",
                f"It needs ssh without a password, the model, and Workbench with mlx in {sys.executable}.",
                detail=self._last[0],
            )
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        deque(self._lines(), maxlen=0)
        # This rank would wait for it for ever, inside MLX. As a dead worker it is restarted.
        print(f"RuntimeError: the host {self.host} was lost ({self._last[0]})", flush=True)
        os._exit(1)

    def _lines(self) -> Iterator[str]:
        assert self._process.stdout
        for raw in iter(self._process.stdout.readline, b""):
            if (line := raw.decode(errors="replace").strip()) and line != READY:
                self._last.append(line)
                self._log(f"[{self.host}] {line}")
            yield line


class Followers:
    """Followers starts the other ranks, joins the ring as rank 0, and broadcasts calls to them."""

    def __init__(self, plan: Plan, version: int, log: Callable[[str], None]) -> None:
        hosts = str(plan.options.hosts).split(",")
        with ExitStack() as stack:  # a port that is free here is likely to be so elsewhere
            ports = [stack.enter_context(socket.create_server((hosts[0], 0))).getsockname()[1] for _ in hosts]
        ring = [[f"{host}:{port}"] for host, port in zip(hosts, ports, strict=True)]
        self._all = [_Follower(host, log) for host in hosts[1:]]
        for rank, follower in enumerate(self._all, 1):
            follower.send(version)
            follower.send(Start(plan, rank, ring))
        for follower in self._all:
            follower.await_ready()
        self.group = join(ring, 0)

    def broadcast(self, call: str, *arguments: object) -> None:
        for follower in self._all:
            follower.send((call, arguments))


class LeadingForward(Forward):
    """This is rank 0's Forward, which broadcasts each call to the other ranks.

    A slot operation is broadcast only when the cache calls it, and not when a step does.
    """

    def __init__(self, model: Any, followers: Followers, *, batched: bool) -> None:
        super().__init__(model, batched=batched)
        self._followers = followers

    def slots(self, count: int) -> Slots:
        def broadcasting(name: str, call: Callable[..., None]) -> Callable[..., None]:
            def both(*arguments: int) -> None:
                self._followers.broadcast(name, *arguments)
                call(*arguments)

            return both

        own = super().slots(count)
        trim, copy = own.trim and broadcasting("trim", own.trim), own.copy and broadcasting("copy", own.copy)
        return replace(own, drop=broadcasting("drop", own.drop), trim=trim, copy=copy)

    def __call__(self, chunks: list[Chunk]) -> list[mx.array]:
        self._followers.broadcast(
            "run", *(RankChunk(c.block_table, c.token_ids, c.end, len(c.logit_positions)) for c in chunks)
        )
        return super().__call__(chunks)


def follow_calls(forward: Forward, line: bytes) -> None:
    """Repeat one call that rank 0 has broadcast."""
    call, arguments = json.loads(line)
    if call == "run":
        work: Any = msgspec.convert(arguments, list[RankChunk])
        forward(work)
    else:
        getattr(forward.slots(0), call)(*arguments)
