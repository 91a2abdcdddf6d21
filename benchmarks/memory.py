"""The plan's memory estimate against the memory that the model's processes hold with a full KV cache.

python -m benchmarks.memory [SOURCE ...] [--engine ENGINE]
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import psutil

import workbench

_SOURCES = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
_KV_TOKENS = 2048
_NUM_REQUESTS = 8
_REPLY_TOKENS = 8


def _resident_bytes(pid: int) -> int:
    process = psutil.Process(pid)
    return sum(part.memory_info().rss for part in (process, *process.children(recursive=True)))


def _measure(source: str, engine: str) -> str:
    options = {"engine": engine, "device": "cpu", "kv_tokens": _KV_TOKENS}
    plan = workbench.plan(source, **options)
    estimate = plan.engines.memory_bytes[plan.engine]
    model, rng = workbench.launch(source, **options), random.Random(0)
    length = _KV_TOKENS // _NUM_REQUESTS - _REPLY_TOKENS
    prompts = [rng.choices(range(100, 10_000), k=length) for _ in range(_NUM_REQUESTS)]
    with ThreadPoolExecutor(_NUM_REQUESTS) as pool:
        list(pool.map(lambda ids: model.complete(ids, max_tokens=_REPLY_TOKENS, ignore_eos=True), prompts))
    measured = _resident_bytes(model.pid)
    model.stop()
    sizes = f"estimated {estimate / 1e6:.0f} MB, measured {measured / 1e6:.0f} MB"
    return f"{model.name} on {plan.engine}: {sizes}, ratio {estimate / measured:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=_SOURCES)
    parser.add_argument("--engine", default="auto")
    arguments = parser.parse_args()
    for source in arguments.sources:
        print(_measure(source, arguments.engine), flush=True)


if __name__ == "__main__":
    main()
