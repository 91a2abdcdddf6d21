"""Workbench against `vllm serve` or `transformers serve --continuous-batching`, alternating, on a CPU.

python -m benchmarks.serving PATH/TO/bin/vllm
"""

import argparse
import os
import random
import sys
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.servers import serving


def _peer(program: Path, model: str, same: list[str]) -> tuple[list[str], dict[str, str]]:
    if program.name != "vllm":
        return [str(program), "serve", *same, "--continuous-batching"], {}
    environment = {
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),
        "LD_PRELOAD": str(program.parents[1] / "lib" / "libiomp5.so"),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [str(program), "serve", model, "--dtype", "float32", "--max-model-len", "4096"], environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the vllm or transformers command of another environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    same = [args.model, "--device", "cpu", "--dtype", "float32"]
    with (
        serving([sys.executable, "-m", "workbench", "serve", *same, "--no-api-key"]) as ours,
        serving(*_peer(Path(args.peer), args.model, same)) as peer,
    ):
        for url in (ours, peer):
            workloads.measure(url, args.model, [workloads.Ask([{"role": "user", "content": "Hello"}], 4)], 1)
        for workload, num_clients in workloads.CLIENTS.items():
            ratios = []
            for run in range(args.runs):
                asks = workload(random.Random(run))  # new prompts, so that no run finds them cached
                (our_s, our_tokens), (peer_s, peer_tokens) = (
                    workloads.measure(url, args.model, asks, num_clients) for url in (ours, peer)
                )
                ratios.append(peer_s / our_s)
                print(
                    f"{workload.__name__}: Workbench {our_s:.1f} s for {our_tokens} tokens, "
                    f"the peer {peer_s:.1f} s for {peer_tokens}",
                    flush=True,
                )
            print(f"{workload.__name__}: {median(ratios):.2f} times as fast (median)", flush=True)


if __name__ == "__main__":
    main()
