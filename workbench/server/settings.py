"""Settings holds what an endpoint was started with."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Two endpoints with equal Settings on one port serve alike."""

    host: str
    api_key: str | None = field(repr=False)
    origins: tuple[str, ...]
    media_hosts: tuple[str, ...]
    log: Path | None
    key_place: str = field(compare=False)
    named_port: int | None = field(compare=False)  # None if any would do
