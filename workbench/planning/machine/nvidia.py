"""Ask NVIDIA's driver about its cards. Unlike CUDA's own calls, that takes no memory on them."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass

_FIELDS = "uuid,compute_cap,memory.free,memory.total,driver_version,name"
_FIRST_DRIVERS = {13: 580, 12: 525, 11: 450}  # for each major version of CUDA
_MIB = 2**20


@dataclass(frozen=True)
class Card:
    """A Card is one NVIDIA GPU. A figure that the driver does not give is None."""

    uuid: str
    name: str
    capability: int | None  # 75 stands for 7.5
    free_bytes: int | None
    total_bytes: int | None
    driver: str

    @property
    def cuda(self) -> int:
        """Return the newest major version of CUDA that its driver runs."""
        release = int(self.driver.partition(".")[0])
        return next((major for major, first in _FIRST_DRIVERS.items() if release >= first), 10)


def cards() -> list[Card]:
    """Return all cards of this machine, also those that CUDA_VISIBLE_DEVICES hides."""
    command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        listing = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20, check=True
        )
        return [
            _card(*line.split(", ", 5)) for line in listing.stdout.splitlines() if line.startswith("GPU-")
        ]
    return []


def first_driver(cuda: int) -> int | None:
    """Return the first release of the driver that runs this major version of CUDA."""
    return _FIRST_DRIVERS.get(cuda)


def _card(uuid: str, capability: str, free: str, total: str, driver: str, name: str) -> Card:
    def number(text: str, unit: int) -> int | None:
        return round(float(text) * unit) if text[:1].isdigit() else None  # or "[N/A]"

    return Card(uuid, name, number(capability, 10), number(free, _MIB), number(total, _MIB), driver)
