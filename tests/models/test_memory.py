"""A real model in a real kernel gives its memory back."""

from itertools import pairwise

import pytest

from tests.support import eventually, tiny
from tests.support.kernel import Kernel


@pytest.fixture
def kernel(tiny_folder):
    """A first launch has imported the libraries."""
    with Kernel() as kernel:
        kernel.ok(
            f"%load_ext workbench\nimport workbench\n%llm launch '{tiny_folder}' --in-kernel --device cpu"
        )
        yield kernel


def test_five_launches_return_their_memory_with_handles_and_panels_left(kernel, tmp_path):
    tiny.save("llama", tmp_path / "wide", sizes={"hidden_size": 384, "intermediate_size": 16_384})  # 150 MB
    kernel.ok("import psutil, threading\npanels, sizes, threads = [], [], []")
    for _ in range(5):
        kernel.ok(f"workbench.launch({str(tmp_path / 'wide')!r}, in_kernel=True, device='cpu', context=64)")
        kernel.ok("panels.append(workbench.chat())\n%llm stop wide")
        kernel.ok("sizes.append(psutil.Process().memory_info().rss)")
        kernel.ok("threads.append(sum(t.name == 'tqdm_monitor' for t in threading.enumerate()))")
    # A leak adds at least the packed 75 MB at every launch. The top of each of malloc's arenas, which no
    # trim returns, comes and goes by up to 64 MB.
    growth = [after - before for before, after in pairwise(kernel.value("sizes"))]
    assert min(growth) < 40e6
    assert sum(growth) < 225e6
    assert kernel.value("threads[-1] - threads[0]") == 0
    assert (
        kernel.value("[m.status for m in Out.values() if getattr(m, 'name', '') == 'wide']")
        == ["stopped"] * 5
    )
    assert eventually(
        lambda: kernel.value("{panel._updates.state.get('status') for panel in panels}") == {"stopped"}
    )
    kernel.ok("for panel in panels: panel.close()")
