"""A launch that ends while its worker imports torch leaves no process behind."""

import psutil
import pytest

from tests.support import eventually, is_gone
from tests.support.kernel import Kernel


@pytest.fixture
def kernel():
    with Kernel() as kernel:
        kernel.ok("%load_ext workbench\nimport os, workbench")
        yield kernel


def test_interrupting_the_import_leaves_nothing_behind(kernel, tiny_folder):
    result = kernel.run(f"%llm launch '{tiny_folder}'", interrupt_when=lambda text: "Importing" in text)
    assert result.error == "Interrupted."
    assert kernel.value("workbench.models()") == []
    assert psutil.Process(kernel.value("os.getpid()")).children() == []


def test_a_kernel_killed_during_the_import_leaves_nothing_behind(kernel, tiny_folder):
    process = psutil.Process(kernel.value("os.getpid()"))
    kernel.client.execute(f"%llm launch '{tiny_folder}'")
    [worker] = eventually(lambda: [child for child in process.children() if child.memory_info().rss > 1e8])
    process.kill()
    assert eventually(lambda: is_gone(worker.pid), seconds=5)
