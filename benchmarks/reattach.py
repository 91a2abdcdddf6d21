"""A launch cell with --keep in a fresh kernel: the first time, and after each of five restarts.

python -m benchmarks.reattach
"""

from statistics import median

from benchmarks.kernels import printed_by

_CELL = """
import time
started = time.perf_counter()
%load_ext workbench
model = %llm launch HuggingFaceTB/SmolLM2-135M-Instruct --name reattach-benchmark --keep
print(time.perf_counter() - started, model.pid)
"""


def main() -> None:
    cells = [*[_CELL] * 5, f"{_CELL}model.stop()"]
    seconds, pids = zip(*(printed_by(cell)[-1].split() for cell in cells), strict=True)
    first, *later = map(float, seconds)
    print(f"First launch {first:.1f} s; again {median(later):.2f} s (median), {max(later):.2f} s (worst)")
    print(f"Ratio {median(later) / first:.2f}; the same worker throughout: {len(set(pids)) == 1}")


if __name__ == "__main__":
    main()
