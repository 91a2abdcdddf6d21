"""Two replicas against one, prefix routing against round robin, and the endpoint's own ceiling.

python -m benchmarks.replicas
"""

import asyncio
import json
import multiprocessing
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show
from benchmarks.workloads import words
from tests.support import tiny
from workbench.engines.replicas.router import Router
from workbench.engines.stream import EventStream
from workbench.engines.supervisor.request_queue import RequestQueue
from workbench.types.events import Accepted, Delta, Finished, Token, Usage

_rng = random.Random(0)


def _tokens_per_s(model: workbench.Model, num_clients: int) -> float:
    """Each client asks twice."""
    prompts, started = [words(_rng, 32) for _ in range(2 * num_clients)], time.perf_counter()
    with ThreadPoolExecutor(num_clients) as clients:
        replies = list(
            clients.map(lambda text: model.complete(text, max_tokens=64, ignore_eos=True), prompts)
        )
    return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - started)


def _hit_rate(model: workbench.Model) -> tuple[float, float]:
    """Eight chats about texts of 300 words, four turns each, three at a time. Also the seconds."""

    def chat(text: str) -> list[workbench.Reply]:
        messages, replies = [{"role": "system", "content": text}], []
        for _ in range(4):
            messages.append({"role": "user", "content": words(_rng, 10)})
            replies.append(model.ask(messages, max_tokens=8))
            messages += replies[-1].messages
        return replies

    texts, started = [words(_rng, 300) for _ in range(8)], time.perf_counter()
    with ThreadPoolExecutor(3) as clients:
        usages = [reply.usage for replies in clients.map(chat, texts) for reply in replies]
    rate = sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)
    return rate, time.perf_counter() - started


def measure() -> Iterator[Result]:
    one, two = (workbench.launch(SMOL, name=f"{n}", replicas=n, threads=1, device="cpu") for n in (1, 2))
    pairs = [(_tokens_per_s(two, 32), _tokens_per_s(one, 16)) for _ in range(3)]
    yield ratio_of(
        "Two one-thread replicas against one", pairs, "{:.0f} tokens/s against {:.0f}", at_least=1.6
    )
    runs, turns = [], count()
    for _ in range(3):
        with mock.patch.object(Router, "choose", lambda _self, _request, loads: next(turns) % len(loads)):
            round_robin = _hit_rate(two)
        runs.append((_hit_rate(two), round_robin))
    rates, seconds = ([(ours[at], round_robin[at]) for ours, round_robin in runs] for at in (0, 1))
    yield ratio_of(
        "Hit rate, routed by prefix against round robin", rates, "{:.0%} against {:.0%}", at_least=1
    )
    yield ratio_of("The same chats' time", seconds, "{:.1f} s against {:.1f}")
    for model in (one, two):
        model.stop()


def _instantly(_queue: RequestQueue, request: object) -> EventStream:
    stream, length = EventStream(lambda: None), request.sampling.max_tokens
    deltas = [Delta(" word", [Token(1, b" word")], 0)] * length
    for event in (Accepted(8), *deltas, Finished("length", Usage(8, length, 0))):
        stream.put(event)
    return stream


def _load(port: int, num_tokens: int, stream: bool) -> float:
    """Requests a second from 32 clients, which read bytes and parse nothing."""
    messages = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"model": "instant", "messages": messages, "max_tokens": num_tokens, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json"

    async def client(until: float) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
        num_done = 0
        while time.perf_counter() < until:
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            if not headers.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(headers)
            length = re.search(rb"content-length: (\d+)", headers)
            await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n"))
            num_done += 1
        writer.close()
        return num_done

    async def run() -> float:
        started = time.perf_counter()
        return sum(await asyncio.gather(*(client(started + 5) for _ in range(32)))) / (
            time.perf_counter() - started
        )

    return asyncio.run(run())


def ceiling() -> None:
    """With an engine that answers at once, and the clients in another process."""
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
    ):
        model = workbench.launch(
            tiny.save("llama", Path(folder)), name="instant", in_kernel=True, device="cpu"
        )
        endpoint = workbench.serve(port=0, api_key=False)
        with mock.patch.object(RequestQueue, "submit", _instantly):
            for num_tokens, stream in ((1, False), (1, True), (256, False), (256, True)):
                rate = clients.submit(_load, endpoint._port, num_tokens, stream).result()
                print(f"{num_tokens=}, {stream=}: {rate:,.0f} requests/s, {rate * num_tokens:,.0f} tokens/s")
        endpoint.stop()
        model.stop()


if __name__ == "__main__":
    show(measure())
    ceiling()
