"""What `%load_ext workbench` costs in a fresh kernel.

python -m benchmarks.load_ext
"""

from statistics import median

from benchmarks.kernels import printed_by

_CELL = """
import sys, time
started = time.perf_counter()
%load_ext workbench
print(time.perf_counter() - started, "torch" in sys.modules)
"""


def main() -> None:
    seconds, has_torch = zip(*(printed_by(_CELL)[0].split() for _ in range(5)), strict=True)
    print(f"%load_ext: {median(map(float, seconds)):.3f} s (median); imports torch: {'True' in has_torch}")


if __name__ == "__main__":
    main()
