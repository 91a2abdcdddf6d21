"""The real probe and the real reader of nvidia-smi, on stand-ins for torch and for that program."""

import os
import sys

import pytest

from tests.support.described_machines import MIB, write_nvidia_smi, write_program
from workbench.engines.diagnosis import is_out_of_memory
from workbench.engines.specs.built_in import LLAMA_CPP, TRANSFORMERS
from workbench.planning.machine import hardware, nvidia
from workbench.types.plan import Device

T4 = "GPU-aa, 7.5, 15095, 15360, 580.82.07, Tesla T4"
TORCH = """
from types import SimpleNamespace as Space
cards = [Space(uuid=uuid, major=major, minor=minor, total_memory=99) for uuid, major, minor in {cards}]
def mem_get_info(index):
    assert cards[index].uuid.startswith("mig"), "this makes a context on the card"
    return 7, 99
version, backends = Space(cuda={cuda!r}), Space(mps=Space(is_available=bool))
cuda = Space(
    is_available=lambda: bool(cards), device_count=cards.__len__, get_device_properties=cards.__getitem__,
    get_arch_list=lambda: ["sm_75", "sm_90a", "compute_120"] if cards else [], mem_get_info=mem_get_info,
)
"""


@pytest.fixture
def detect(tmp_path, monkeypatch):
    def on(listed, cards=(), cuda="13.0"):
        write_nvidia_smi(tmp_path, *listed)
        (tmp_path / "torch.py").write_text(TORCH.format(cards=cards, cuda=cuda))
        return hardware.detect(TRANSFORMERS, sys.executable)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return on


def test_free_memory_comes_from_the_driver_by_uuid_and_from_cuda_only_for_a_partition(detect):
    listed = [
        T4,
        "GPU-bb, 9.0, 2000, 81559, 580.82.07, H100, PCIe",
        "GPU-cc, 9.0, [N/A], [N/A], 580.82.07, H100",
    ]
    machine = detect(listed, [("bb", 9, 0), ("aa", 7, 5), ("mig-1", 9, 0)])
    assert machine.unused_gpu is None
    assert machine.accelerators == (
        Device("cuda:0", 2000 * MIB, True, 99, 90),
        Device("cuda:1", 15_095 * MIB, False, 99, 75),
        Device("cuda:2", 7, True, 99, 90),
    )


@pytest.mark.parametrize(
    ("listed", "torch", "why"),
    [
        (T4.replace("580.82", "550.54"), {}, "built for CUDA 13, and driver 550.54.07 runs only CUDA 12"),
        (T4, {"cuda": None}, "built for CPUs only. Install a torch for CUDA 13."),
        (
            "GPU-aa, 6.0, 16000, 16384, 580.82.07, Tesla P100",
            {"cards": [("aa", 6, 0)]},
            "capability 7.5 or more",
        ),
        (T4, {}, "CUDA does not start"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_the_reason(detect, listed, torch, why):
    machine = detect([listed], **torch)
    assert (machine.accelerators, why in machine.unused_gpu.message) == ((), True)
    assert "this machine's Tesla" in machine.unused_gpu.cause


def test_a_hidden_gpu_and_a_cpu_build_of_llama_cpp_are_named(detect, monkeypatch):
    detect([T4])
    monkeypatch.setattr(hardware, "probe", lambda *_: hardware.Probed([]))
    assert hardware.detect(LLAMA_CPP, sys.executable).unused_gpu.remedy.endswith("%llm install llama.cpp")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES= hides it" in detect([T4]).unused_gpu.cause


def test_nvidia_smi_without_a_driver_is_no_gpu(detect, tmp_path):
    assert detect([]).unused_gpu is None
    write_program(tmp_path, "nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    assert nvidia.cards() == []


@pytest.mark.parametrize(
    "text",
    [
        "MPS backend out of memory (MPS allocated: 17.55 GB, other allocations: 464.00 KB)",
        "Invalid buffer size: 14.00 GB",
        "[metal::malloc] Attempting to allocate 20 bytes",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_a_lack_of_memory_is_recognized_in_a_plain_runtime_error(text):
    assert (is_out_of_memory(RuntimeError(text)), is_out_of_memory(RuntimeError("shapes differ"))) == (
        True,
        False,
    )
