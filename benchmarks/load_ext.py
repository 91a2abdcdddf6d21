"""What `%load_ext workbench` costs in a fresh kernel.

python -m benchmarks.load_ext
"""

from statistics import median

import nbformat
from nbclient import NotebookClient

_CELL = """
import sys, time
started = time.perf_counter()
%load_ext workbench
print(time.perf_counter() - started, "torch" in sys.modules)
"""


def main() -> None:
    results = []
    for _ in range(5):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(_CELL)])
        results.append(NotebookClient(notebook).execute().cells[0].outputs[0].text.split())
    seconds, has_torch = zip(*results, strict=True)
    print(f"%load_ext: {median(map(float, seconds)):.3f} s (median); imports torch: {'True' in has_torch}")


if __name__ == "__main__":
    main()
