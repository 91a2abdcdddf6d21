"""Workbench against `vllm serve`, `llama-server` or `transformers serve`, alternating, on a CPU.

python -m benchmarks.serving PATH/TO/bin/vllm
python -m benchmarks.serving PATH/TO/bin/llama-server --model MODEL-F16.gguf
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workloads
from benchmarks.results import SMOL, Result, ratio_of, show
from benchmarks.servers import serving

_FLOAT32 = ["--device", "cpu", "--dtype", "float32"]
_TARGETS = {
    "vllm": {"solo": 1.25, "burst": 1.25, "table": 2, "turns": 1.25},
    "llama-server": {"solo": 1, "burst": 1, "table": 1, "turns": 1},
}


def _peer(program: Path, model: str) -> tuple[list[str], dict[str, str]]:
    cores = sorted(os.sched_getaffinity(0))
    if program.name == "llama-server":
        sizes = ["--parallel", "16", "--ctx-size", "32768", "--kv-unified", "--threads", str(len(cores))]
        return [str(program), "--model", model, *sizes], {}
    if program.name != "vllm":
        return [str(program), "serve", model, *_FLOAT32, "--continuous-batching"], {}
    environment = {
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),
        "LD_PRELOAD": str(program.parents[1] / "lib" / "libiomp5.so"),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [str(program), "serve", model, "--dtype", "float32", "--max-model-len", "4096"], environment


def measure(program: Path, model: str = SMOL, runs: int = 3) -> Iterator[Result]:
    flags = ["--device", "cpu"] if model.endswith(".gguf") else _FLOAT32
    with (
        serving([sys.executable, "-m", "workbench", "serve", model, *flags, "--no-api-key"]) as ours,
        serving(*_peer(program, model)) as peer,
    ):
        for url in (ours, peer):
            workloads.measure(url, model, [workloads.Ask([{"role": "user", "content": "Hello"}], 4)], 1)
        for workload, num_clients in workloads.CLIENTS.items():
            pairs, name = [], workload.__name__
            for run in range(runs):
                asks = workload(random.Random(run))  # new prompts, so that no run finds them cached
                (our_s, our_tokens), (peer_s, peer_tokens) = (
                    workloads.measure(url, model, asks, num_clients) for url in (ours, peer)
                )
                pairs.append((peer_s, our_s))
                tokens = f"{our_tokens} tokens in {our_s:.1f} s, the peer {peer_tokens} in {peer_s:.1f} s"
                print(f"{name}: {tokens}", file=sys.stderr)
            target = {"at_least": _TARGETS[program.name][name]} if program.name in _TARGETS else {}
            detail = "{1:.1f} s against {0:.1f} s"
            yield ratio_of(f"Speed against {program.name}: `{name}`", pairs, detail, **target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the peer's command")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--runs", type=int, default=3)
    show(measure(**vars(parser.parse_args())))
