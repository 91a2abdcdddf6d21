"""What an engine says about itself. Times are seconds since the epoch."""

from typing import Literal

from msgspec import Struct

from workbench.types.options import Sampling

Capability = Literal["chat", "steps", "kv_map"]
Phase = Literal["queued", "prefill", "decode", "preempted", "done"]
BlockState = Literal["free", "idle", "owned", "shared"]


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What was really loaded, which can differ from the plan."""

    engine: str
    device: str
    dtype: str
    context: int
    capabilities: frozenset[Capability]
    defaults: Sampling
    weights_bytes: int
    kv_bytes: int
    num_blocks: int
    block_tokens: int
    cache: str  # paged or native
    linear: str  # plain, packed-float16 or packed-float32
    layers: str  # library or lean
    notes: tuple[str, ...] = ()


class Progress(Struct, frozen=True):
    stage: str
    done: int = 0
    total: int | None = None
    in_bytes: bool = False


class StepRecord(Struct, frozen=True, kw_only=True):
    engine_id: str
    step: int
    started: float
    duration_s: float
    num_requests: int
    prefill_tokens: int
    decode_tokens: int
    generated_tokens: int
    num_preempted: int
    num_waiting: int
    used_blocks: int


class RequestRecord(Struct, frozen=True, kw_only=True):
    engine_id: str
    request_id: str
    number: int  # order of arrival, short enough to show
    origin: str
    phase: Phase
    submitted: float
    admitted: float | None
    first_token: float | None
    finished: float | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    num_preemptions: int
    finish_reason: str | None

    @property
    def first_token_s(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.submitted


class Block(Struct, frozen=True, array_like=True):
    state: BlockState
    owner: str | None = None  # the request that has held it longest


class Report(Struct, kw_only=True, omit_defaults=True):
    """All that changed since the last report."""

    steps: list[StepRecord] = []
    requests: list[RequestRecord] = []
    texts: dict[str, str] = {}  # request id -> text to append
    blocks: dict[int, Block] = {}
    log: list[str] = []
    progress: Progress | None = None
