"""Every target in one table. A peer that is not named is left out, and the table says so.

python -m benchmarks --vllm PATH/TO/bin/vllm --openvino PATH/TO/bin/optimum-cli \\
    --llama-server PATH/TO/bin/llama-server
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    busy_cell,
    cpu_limits,
    dashboard,
    evaluation,
    first_token,
    host,
    hybrids,
    internals,
    llama_cpp_decode,
    memory,
    pooling,
    quantization,
    replicas,
    rollouts,
    scaling,
    scoring,
    serving,
    speculation,
    suggest,
    tables,
    traffic,
    vision,
)
from benchmarks.results import SMOL, Result, show
from tests.support import checkpoints, gguf_files
from workbench.engines.environments import is_importable


def _measure(
    gguf: str, vllm: Path | None, openvino: Path | None, llama_server: Path | None
) -> Iterator[Result]:
    eight_bits, on_llama_cpp = {"quantize": "8bit"}, {"engine": "llama.cpp"}
    for flag, program, variants in (
        ("--vllm", vllm, [{}]),
        ("--openvino", openvino, [{}, eight_bits]),
        ("--llama-server", llama_server, [{}, eight_bits, on_llama_cpp]),
    ):
        if not program:
            print(f"| Not measured, for lack of {flag} | | | |")
            continue
        for variant in variants:
            yield from serving.measure(program, **variant)
    yield from cpu_limits.measure()
    yield from quantization.measure()
    yield from speculation.measure_draft()
    yield from llama_cpp_decode.measure(gguf)
    yield from busy_cell.measure(SMOL, gguf)
    yield from dashboard.measure()
    yield from first_token.measure()
    yield from memory.measure(SMOL)
    yield from memory.measure_shaped()
    yield from hybrids.measure()
    yield from suggest.measure()
    yield from host.measure()
    yield from scaling.measure()
    yield from tables.measure()
    yield from evaluation.measure()
    yield from internals.measure()
    yield from rollouts.measure()
    yield from traffic.measure()
    if vllm:
        yield from traffic.measure_against(vllm)
    yield from vision.measure()
    yield from replicas.measure()
    if is_importable("lm_eval"):
        yield from scoring.measure()
    else:
        print("| Not measured, for lack of lm-eval | | | |")
    if is_importable("sentence_transformers"):
        yield from pooling.measure()
    else:
        print("| Not measured, for lack of sentence-transformers | | | |")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--vllm", type=Path)
parser.add_argument("--openvino", type=Path)
parser.add_argument("--llama-server", type=Path)
peers = vars(parser.parse_args())
with TemporaryDirectory() as folder:
    path = Path(folder) / "SmolLM2-135M-F16.gguf"
    show(_measure(str(gguf_files.convert(checkpoints.fetch(SMOL).path, path, "F16", "smollm")), **peers))
