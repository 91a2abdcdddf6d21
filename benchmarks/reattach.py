"""A launch cell with --keep in a fresh kernel: the first time, and after each of five restarts.

python -m benchmarks.reattach
"""

from statistics import median

import nbformat
from nbclient import NotebookClient

_CELL = """
import time
started = time.perf_counter()
%load_ext workbench
model = %llm launch HuggingFaceTB/SmolLM2-135M-Instruct --name reattach-benchmark --keep
print(time.perf_counter() - started, model.pid)
"""


def _run(cell: str) -> list[str]:
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    return NotebookClient(notebook).execute().cells[0].outputs[-1].text.split()


def main() -> None:
    cells = [*[_CELL] * 5, f"{_CELL}model.stop()"]
    seconds, pids = zip(*map(_run, cells), strict=True)
    first, *later = map(float, seconds)
    print(f"First launch {first:.1f} s; again {median(later):.2f} s (median), {max(later):.2f} s (worst)")
    print(f"Ratio {median(later) / first:.2f}; the same worker throughout: {len(set(pids)) == 1}")


if __name__ == "__main__":
    main()
