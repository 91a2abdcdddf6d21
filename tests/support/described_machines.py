"""This module makes the planner see another machine: its driver, and what each engine finds there."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from workbench.engines import environments
from workbench.planning.machine import hardware, nvidia
from workbench.types.plan import Device

GB, MIB, GIB = 10**9, 2**20, 2**30
EVERYTHING = frozenset({"transformers", "llama.cpp", "mlx", "vllm", "sglang", *environments.EXTRAS})


@dataclass(frozen=True)
class Machine:
    free_host_bytes: float
    cards: tuple = ()
    working_set_bytes: float = 0  # of a Mac's GPU
    wired_bytes: float = 0

    @property
    def is_mac(self):
        return bool(self.working_set_bytes)

    @property
    def fresh(self):
        """Return what installing Workbench brings there."""
        return frozenset({"transformers", "mlx"} if self.is_mac else {"transformers"})

    def probe(self, spec, _python, _cards):
        if self.is_mac:
            return hardware.Probed([Device("mps", int(self.working_set_bytes), spec.name != "llama.cpp")])
        if spec.name == "mlx":
            return hardware.Probed([])
        cuda = 12 if spec.name == "llama.cpp" else 13
        devices = [
            Device(f"cuda:{index}", card.free_bytes, card.capability >= 80, card.total_bytes, card.capability)
            for index, card in enumerate(self.cards)
            if card.cuda >= cuda
        ]
        return hardware.Probed(devices, f"{cuda}.0")


def card(name, capability, mib, driver="580.82.07"):
    return nvidia.Card(f"GPU-{name}", name, capability, (mib - 265) * MIB, mib * MIB, driver)


T4 = card("Tesla T4", 75, 15_360)
MACHINES = {
    "Colab T4": Machine(11.5 * GB, (T4,)),
    "Kaggle 2 T4": Machine(30 * GB, (T4, T4)),
    "L4": Machine(52 * GB, (card("NVIDIA L4", 89, 23_034),)),
    "A100": Machine(82 * GB, (card("NVIDIA A100", 80, 40_960),)),
    "H100": Machine(200 * GB, (card("NVIDIA H100", 90, 81_559),)),
    "old driver": Machine(60 * GB, (card("NVIDIA GeForce RTX 3090", 86, 24_576, "535.183.01"),)),
    "Mac 8": Machine(2 * GB, (), 8 * GIB * 2 / 3, 1.4 * GB),
    "Mac 16": Machine(5 * GB, (), 16 * GIB * 2 / 3, 2.2 * GB),
    "Mac 64": Machine(40 * GB, (), 48 * GIB, 4 * GB),
}


@contextmanager
def on(machine, installed):
    memory = SimpleNamespace(available=int(machine.free_host_bytes), wired=int(machine.wired_bytes))
    replacements = [
        (nvidia, "cards", lambda: list(machine.cards)),
        (hardware, "probe", machine.probe),
        (
            hardware,
            "sys",
            SimpleNamespace(platform="darwin" if machine.is_mac else "linux", executable="python"),
        ),
        (hardware, "is_apple_silicon", lambda: machine.is_mac),
        (hardware, "has_gpu_driver", lambda: bool(machine.cards)),
        (hardware.psutil, "virtual_memory", lambda: memory),
        (hardware.limits, "memory_left", list),
        (environments, "interpreter", lambda spec: sys.executable if spec.name in installed else None),
        (environments, "has_extra", lambda name: name in installed),
        (environments, "locate", lambda *_: None),  # so no library's list of architectures is read
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def write_program(folder, name, script):
    """Write a shell script into a folder, which the test puts on PATH."""
    (path := folder / name).write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def write_nvidia_smi(folder, *lines):
    """Each line is a card as the driver lists it: UUID, capability, free and total MiB, driver and name."""
    write_program(folder, "nvidia-smi", "\n".join(f"echo '{line}'" for line in lines))
