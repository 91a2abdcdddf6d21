"""Workbench against `transformers serve --continuous-batching`, in alternating runs.

python -m benchmarks.serving PATH/TO/bin/transformers
"""

import argparse
import random
import sys
from statistics import median

from benchmarks import workloads
from benchmarks.servers import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the transformers command of an environment with its serving extra")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    same = [args.model, "--device", "cpu", "--dtype", "float32"]
    with (
        serving([sys.executable, "-m", "workbench", "serve", *same, "--no-api-key"]) as ours,
        serving([args.peer, "serve", *same, "--continuous-batching"]) as peer,
    ):
        for url in (ours, peer):
            workloads.measure(url, args.model, [workloads.Ask([{"role": "user", "content": "Hello"}], 4)])
        for workload in (workloads.burst, workloads.table):
            ratios = []
            for run in range(args.runs):
                asks = workload(random.Random(run))  # new prompts, so that no run finds them cached
                (our_s, our_tokens), (peer_s, peer_tokens) = (
                    workloads.measure(url, args.model, asks) for url in (ours, peer)
                )
                ratios.append(peer_s / our_s)
                print(
                    f"{workload.__name__}: Workbench {our_s:.1f} s for {our_tokens} tokens, "
                    f"transformers serve {peer_s:.1f} s for {peer_tokens}",
                    flush=True,
                )
            print(f"{workload.__name__}: {median(ratios):.2f} times as fast (median)", flush=True)


if __name__ == "__main__":
    main()
