"""An engine reports its state and its work in these records. Times are seconds since the epoch."""

from typing import Literal

from msgspec import Struct

from workbench.types.errors import Failure
from workbench.types.generation import TokenRules
from workbench.types.internals import Internals
from workbench.types.options import FastPath, Sampling, ToolFormatName
from workbench.types.requests import ToolCall

Capability = Literal["chat", "media", "embed", "rerank", "steps", "kv_map"]
# encoding: its images; sent: to a server, no token yet
Phase = Literal["queued", "encoding", "prefill", "decode", "preempted", "sent", "done"]
RUNNING: tuple[Phase, ...] = ("encoding", "prefill", "decode")
BlockState = Literal["free", "idle", "owned", "shared"]
State = Literal[
    "loading", "ready", "idle", "waking", "restarting", "stalled", "unreachable", "failed", "stopped"
]
# A runner may depart from its library's defaults in these ways, to answer as a model was trained.
Adjustment = Literal[
    "start_token",  # a chat gets one that its template does not write
    "end_of_turn",  # the template's ends a chat's reply, though the config does not list it
    "untied_adapter",  # a LoRA changes only one of two tied matrices
    "adapter_settings",  # the adapter's folder has settings of its own, which apply
    "generation_config",  # it has rules for tokens, or stop strings for a server
]


class EngineInfo(Struct, frozen=True, kw_only=True):
    """EngineInfo describes what was really loaded, which can differ from the plan.

    A field is None if the engine does not report it.
    """

    engine: str
    capabilities: frozenset[Capability]
    unsupported: frozenset[str] = frozenset()  # sampling options and fields of a request
    device: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    context: int | None = None
    defaults: Sampling = Sampling()
    rules: TokenRules = TokenRules()
    weights_bytes: int | None = None
    kv_bytes: int | None = None
    num_blocks: int = 0  # with kv_map
    block_tokens: int = 0
    num_states: int = 0  # slots for recurrent states, beside the paged cache
    window: int = 0  # of the layers that give back the pages behind it
    cache: str | None = None  # paged, slots, or native: slots that are not batched
    linear: str = "plain"  # or the kernels' format, such as packed-bfloat16 or packed-8bit
    layers: str = "library"  # or fused
    fast_paths: tuple[FastPath, ...] = ()  # those that passed their checks
    draft: str | None = None  # the draft model's source
    tool_format: ToolFormatName | None = None
    notes: tuple[str, ...] = ()
    tokens_per_s: float | None = None  # for one request, in the self-test
    reply_prefix: str = ""  # a space, if the model writes one that its template would add again
    adjustments: frozenset[Adjustment] = frozenset()
    internals: Internals | None = None  # if it takes captures, steering and adapters
    node: str | None = None  # of a Ray cluster
    dimensions: int | None = None  # of an embedding
    max_frames: int | None = None  # of a video
    vision_error: Failure | None = None  # why a vision model takes only text

    @property
    def task(self) -> Literal["generate", "embed", "rerank"]:
        able = self.capabilities
        return "embed" if "embed" in able else "rerank" if "rerank" in able else "generate"


class EngineStatus(Struct, frozen=True):
    """EngineStatus is a model's current state. `info` comes from its latest load."""

    state: State = "loading"
    pid: int | None = None
    info: EngineInfo | None = None
    problem: Failure | None = None
    is_paused: bool = False


class Replica(Struct, frozen=True):
    """A Replica holds the name and status of one engine in a replica set."""

    name: str  # the engine_id of its records
    engine_status: EngineStatus


class StatusChange(Struct, frozen=True):
    """A StatusChange is the status that a model, or one of its replicas, had from `time` on."""

    time: float
    replica: str | None  # its name
    engine_status: EngineStatus


class Progress(Struct, frozen=True):
    """Progress says how far a long stage, such as a download or a load, has come."""

    stage: str
    done: int = 0
    total: int | None = None
    in_bytes: bool = False
    detail: str = ""


class StepRecord(Struct, frozen=True, kw_only=True):
    """A StepRecord describes one engine step. Its field names are public columns."""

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
    drafted_tokens: int = 0  # draft tokens, which are no part of decode_tokens
    accepted_tokens: int = 0

    @property
    def throughput_tokens(self) -> int:
        """Return the tokens that count toward throughput: those that the step generated.

        An embedding or reranking model has no KV cache, and counts its input tokens instead.
        """
        return self.generated_tokens if self.used_blocks else self.prefill_tokens


class RequestRecord(Struct, frozen=True, kw_only=True):
    """A RequestRecord holds the times and token counts of one request. Its field names are public columns."""

    engine_id: str
    request_id: str
    number: int  # order of arrival, short enough to show
    origin: str
    phase: Phase
    submitted: float
    admitted: float | None
    first_token: float | None
    finished: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    num_preemptions: int | None
    finish_reason: str | None
    phases: tuple[tuple[Phase, float], ...] = ()  # each with its start
    adapter: str | None = None  # the name of the adapter that answered

    @property
    def first_token_s(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.submitted

    @property
    def answered_s(self) -> float | None:
        """Return the latency, unless the request is open, was cancelled or has failed."""
        if self.finished is None or self.finish_reason in ("cancelled", "error"):
            return None
        return self.finished - self.submitted

    def spans(self, now: float) -> list[tuple[Phase, float, float]]:
        """Return each phase with its start and its end. The current one lasts until `now`."""
        ends = [*(start for _, start in self.phases[1:]), self.finished or now]
        return [
            (phase, start, max(start, end)) for (phase, start), end in zip(self.phases, ends, strict=False)
        ]

    def seconds_by_phase(self, now: float) -> dict[Phase, float]:
        seconds: dict[Phase, float] = {}
        for phase, start, end in self.spans(now):
            seconds[phase] = seconds.get(phase, 0) + end - start
        return seconds


class Trace(Struct, kw_only=True, omit_defaults=True):
    """A Trace holds the input and the output of a request. In a report, it holds only what is new."""

    prompt: list[bytes] = []  # token by token, after the template
    sent: str = ""  # in its place, to a server that has the template
    output: list[bytes] = []  # token by token, before any parsing
    times: list[float] = []  # of those
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = []
    error: str = ""
    num_texts: int = 0  # to embed or to rank
    num_pooled: int = 0  # of those
    reused_blocks: list[int] | None = None  # at its latest admission


class Gauges(Struct, frozen=True, kw_only=True):
    """Gauges holds one reading of a server's metrics, which cover all its clients."""

    time: float
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # from 0 to 1
    generated_tokens: float | None = None  # these count up from the server's start
    prompt_tokens: float | None = None
    cached_tokens: float | None = None
    preemptions: float | None = None

    def rate_since(self, earlier: "Gauges") -> float | None:
        """Return the tokens generated per second since an earlier reading, if that is known."""
        if earlier.generated_tokens is None or self.generated_tokens is None or self.time <= earlier.time:
            return None
        return max(0, self.generated_tokens - earlier.generated_tokens) / (self.time - earlier.time)


class Block(Struct, frozen=True, array_like=True):
    """A Block describes the state of one block of the KV cache."""

    state: BlockState
    owner: str | None = None  # the request that has held it longest; if idle, that held it last
    position: int = 0  # among its owner's blocks
    has_state: bool = False  # the recurrent state at its end is kept


class EngineReport(Struct, kw_only=True, omit_defaults=True):
    """An EngineReport holds all that changed since the last report."""

    steps: list[StepRecord] = []
    requests: list[RequestRecord] = []
    gauges: list[Gauges] = []
    traces: dict[str, Trace] = {}  # by request id
    blocks: dict[int, Block] = {}
    blocks_at: float | None = None  # when they changed; None in a snapshot
    log: list[str] = []
    progress: Progress | None = None
    engine_status: EngineStatus | None = None
    replicas: dict[int, Replica] = {}
    status_changes: list[StatusChange] = []  # only in a snapshot
