"""A launch as data: the machine, the checkpoint, and what was decided."""

from msgspec import Struct

from workbench.types.options import DType

BLOCK_TOKENS = 16


class Device(Struct, frozen=True):
    id: str  # cpu, mps or cuda:N
    free_bytes: int
    fast_bfloat16: bool = False


class Hardware(Struct, frozen=True):
    cpu: Device
    num_cores: int
    accelerators: tuple[Device, ...] = ()


class Checkpoint(Struct, frozen=True):
    source: str  # a Hub id or an absolute path
    folder: str
    fingerprint: str  # changes when one of its files does


class Facts(Struct, frozen=True, kw_only=True):
    """What a checkpoint's config and file headers say."""

    num_parameters: int
    stored_dtype: str
    max_context: int | None
    kv_values_per_token: int


class Plan(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    engine: str
    in_kernel: bool
    device: str
    dtype: DType
    num_threads: int
    context: int
    kv_tokens: int
    weights_bytes: int
    kv_bytes: int
    max_batch: int
    max_step_tokens: int
    max_queue: int = 1024
    prefix_cache: bool = True
    tune: bool = True
    notes: tuple[str, ...] = ()
