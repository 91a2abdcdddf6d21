"""What recording and logging cost the endpoint, and how reading a log grows with its size.

The model is scripted and its steps take no time, so a call costs only the endpoint and the scheduler.
With --vllm, `workbench.bench` is compared with `vllm bench serve`, on a real model, in place of that.

python -m benchmarks.traffic [--vllm PATH/TO/bin/vllm]
"""

import argparse
import http.client
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import workbench
from benchmarks.results import SMOL, Result, ratio_of, show
from tests.support import ROOT, scripted_engine
from workbench.engines import registry
from workbench.server.traffic.call import SCOPE_KEY, OpenCall
from workbench.server.traffic.middleware import RecordingMiddleware
from workbench.server.traffic.reading import read_entries
from workbench.server.traffic.translation import translate

_NUM_CLIENTS, _CALLS_PER_CLIENT, _NUM_PAIRS = 16, 40, 15
_NUM_PROMPTS, _REPLY_TOKENS, _CONCURRENCY = 32, 48, 4


def _send(port: int, stream: bool) -> float:
    """Return the requests per second of some clients. This runs in a process of its own."""
    messages = [{"role": "user", "content": "Tell me of the tides. " * 10}]
    body = json.dumps({"model": "tiny", "messages": messages, "max_tokens": 16, "stream": stream})

    def client(_: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for _ in range(_CALLS_PER_CLIENT):
            connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
            assert response.status == 200

    started = time.perf_counter()
    with ThreadPoolExecutor(_NUM_CLIENTS) as clients:
        list(clients.map(client, range(_NUM_CLIENTS)))
    return _NUM_CLIENTS * _CALLS_PER_CLIENT / (time.perf_counter() - started)


async def _without_recording(middleware, scope, receive, send) -> None:
    scope[SCOPE_KEY] = OpenCall.to(scope["path"])
    await middleware._app(scope, receive, send)


def _reading_s(folder: Path, model: workbench.Model, num_calls: int) -> float:
    """Time reading a log and building its requests, as `bench` does."""
    with (folder / "traffic.jsonl").open() as recorded:
        (path := folder / "long.jsonl").write_text(recorded.readline() * num_calls)
    started = time.perf_counter()
    assert len(translate(list(read_entries(path)), model._deployment, ()).calls) == num_calls
    return time.perf_counter() - started


def measure() -> Iterator[Result]:
    with (
        TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn")) as clients,
        mock.patch.dict(registry.BUILT_IN, scripted=scripted_engine.SPEC),
    ):
        folder = Path(name)
        model = workbench.launch(
            scripted_engine.save(folder / "tiny", step_s=0), engine="scripted", in_kernel=True
        )
        endpoint = workbench.serve(port=0, api_key=False, log=folder / "traffic.jsonl")

        def rate(*, stream: bool, records: bool) -> float:
            with (
                nullcontext()
                if records
                else mock.patch.object(RecordingMiddleware, "__call__", _without_recording)
            ):
                result = clients.submit(_send, endpoint._port, stream).result()
            endpoint._catch_up()
            return result

        for stream in (False, True):
            pairs = [
                (rate(stream=stream, records=True), rate(stream=stream, records=False))
                for _ in range(_NUM_PAIRS)
            ]
            what = f"Recording and logging, {'streamed' if stream else 'whole'} replies of 16 tokens"
            yield ratio_of(what, pairs, "{:.0f} against {:.0f} requests/s", at_least=0.95)
        endpoint.stop()
        pairs = [
            (_reading_s(folder, model, 100_000), 10 * _reading_s(folder, model, 10_000)) for _ in range(3)
        ]
        yield ratio_of(
            "Reading 100,000 calls, against ten times 10,000", pairs, "{:.1f} s against {:.1f} s", at_most=1.2
        )
        model.stop()


def _of_vllm(vllm: Path, port: int, prompts: list[str], folder: Path) -> tuple[float, float]:
    (data := folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": text}) + "\n" for text in prompts)
    )
    flags = {
        "base-url": f"http://127.0.0.1:{port}",
        "model": SMOL,
        "dataset-name": "custom",
        "dataset-path": data,
        "custom-output-len": _REPLY_TOKENS,
        "num-prompts": len(prompts),
        "max-concurrency": _CONCURRENCY,
        "temperature": 0,
        "result-filename": folder / "result.json",
    }
    switches = ["--skip-chat-template", "--ignore-eos", "--save-result", "--disable-tqdm"]
    command = [vllm, "bench", "serve", *switches, *(f"--{name}={value}" for name, value in flags.items())]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | quiet, cwd=ROOT)
    result = json.loads((folder / "result.json").read_text())
    assert result["completed"] == len(prompts)
    return result["median_ttft_ms"], result["output_throughput"]


def measure_against(vllm: Path) -> Iterator[Result]:
    """Both send the same prompts from four clients. Each pair has new ones, so the cache is cold."""
    model, endpoint = workbench.launch(SMOL), workbench.serve(port=0, api_key=False)
    words, pairs = ["tide", "moon", "sand", "boat", "wind", "salt", "fish", "rock"], []
    with TemporaryDirectory() as folder:
        for seed in range(5):
            rng = random.Random(seed)
            prompts = [" ".join(rng.choices(words, k=rng.randrange(100, 300))) for _ in range(_NUM_PROMPTS)]
            theirs = _of_vllm(vllm, endpoint._port, prompts, Path(folder))
            settings = {"max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
            bodies = [{"prompt": text} | settings for text in prompts]
            row = workbench.bench(model, requests=bodies, concurrency=_CONCURRENCY).frame.iloc[0]
            pairs.append(((1000 * row.first_token_s, row.tokens_per_s), theirs))
    endpoint.stop()
    model.stop()
    for at, (what, unit) in enumerate((("median first token", "ms"), ("throughput", "tokens/s"))):
        own = [(ours[at], theirs[at]) for ours, theirs in pairs]
        detail = f"{{:.0f}} against {{:.0f}} {unit}"
        yield ratio_of(f"`bench` against `vllm bench serve`: {what}", own, detail, at_least=0.9, at_most=1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--vllm", type=Path)
    vllm = parser.parse_args().vllm
    show(measure_against(vllm) if vllm else measure())
