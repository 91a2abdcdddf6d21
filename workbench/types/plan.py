"""A launch as data: the machine, the checkpoint, and what was decided."""

from msgspec import Struct

from workbench.types.options import DType, LaunchOptions

BLOCK_TOKENS = 16
MAX_QUEUE = 1024


class Device(Struct, frozen=True):
    id: str  # cpu, mps or cuda:N; gpu:N for the other kinds that llama.cpp drives
    free_bytes: int
    fast_bfloat16: bool = False
    total_bytes: int | None = None


class Hardware(Struct, frozen=True):
    cpu: Device
    num_cores: int
    accelerators: tuple[Device, ...] = ()


class Checkpoint(Struct, frozen=True):
    source: str  # a Hub id or an absolute path, perhaps with a quantisation after a colon
    path: str  # a folder, or the first shard of a GGUF file
    fingerprint: str  # changes when one of its files does
    is_gguf: bool = False


class Facts(Struct, frozen=True, kw_only=True):
    """What a checkpoint's config and file headers say."""

    num_parameters: int
    stored_dtype: str
    max_context: int | None
    kv_values_per_token: int
    num_layers: int = 1
    num_kv_heads: int | None = None
    has_experts: bool = False
    stored_bytes: int = 0
    quantization: str | None = None  # as stored: Q4_K_M, awq, MLX 4bit
    is_greedy: bool = False  # by its generation config


class Plan(Struct, frozen=True, kw_only=True):
    """Another package's engine makes its own choices, so its plan has no devices and no sizes."""

    checkpoint: Checkpoint
    engine: str
    in_kernel: bool = False
    device: str = "cpu"
    dtype: DType = "float32"
    num_threads: int = 0
    context: int = 0
    kv_tokens: int = 0
    weights_bytes: int = 0
    kv_bytes: int = 0
    max_batch: int = 0
    max_step_tokens: int = 0
    max_queue: int = MAX_QUEUE
    prefix_cache: bool = True
    tune: bool = True
    notes: tuple[str, ...] = ()
    options: LaunchOptions = LaunchOptions()  # as they were asked for
    quantization: str | None = None  # as stored, or as asked for
    gpu_layers: int | None = None  # None stands for all
    devices: tuple[Device, ...] = ()  # all that it runs on; the sizes above are their sum
    python: str | None = None  # a server's interpreter
    is_greedy: bool = False


class Address(Struct, frozen=True):
    """Where an OpenAI-compatible server listens."""

    url: str  # the part before /models
    api_key: str | None = None
    socket_file: str | None = None

    def __repr__(self) -> str:
        return f"Address({self.url!r})"


class Remote(Struct, frozen=True):
    """One model of a running server."""

    address: Address
    model: str
    kind: str  # names its dialect
    context: int | None
