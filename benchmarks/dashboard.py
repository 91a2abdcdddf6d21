"""What an open dashboard adds to the CPU seconds of kernel and worker, under 16 clients.

The worker does the same work either way, and its time varies by more than the dashboard costs. So the
added seconds are the kernel's, and the worker's count in the whole.

python -m benchmarks.dashboard
"""

from collections.abc import Iterator

from benchmarks.kernels import printed_by
from benchmarks.results import SMOL, Result, ratio_of, show

_CELL = f"""
import time, psutil, workbench
model = workbench.launch("{SMOL}", device="cpu")
worker = psutil.Process(model.pid)

def load():
    before = time.process_time(), sum(worker.cpu_times()[:2])
    streams = [model.stream(f"Tell story {{n}}.", max_tokens=60 + n, ignore_eos=True) for n in range(48)]
    [stream.reply for stream in streams]
    return time.process_time() - before[0], sum(worker.cpu_times()[:2]) - before[1]

load()
for _ in range(3):
    kernel_s, worker_s = load()
    panel = workbench.dashboard()
    display(panel)
    panel._commands.put({{"do": "watch", "page": "benchmark", "watching": True}})
    print(load()[0] - kernel_s, kernel_s + worker_s)
    panel.close()
"""


def measure() -> Iterator[Result]:
    pairs = [(float(added), float(whole)) for added, whole in map(str.split, printed_by(_CELL))]
    yield ratio_of("An open dashboard's cost", pairs, "{:.2f} CPU seconds on top of {:.1f}", at_most=0.03)


if __name__ == "__main__":
    show(measure())
