"""Choose device, dtype and sizes. A pure function of the facts, the hardware and the options."""

from workbench.types.errors import InputError, LaunchError
from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import BLOCK_TOKENS, Checkpoint, Device, Facts, Hardware, Plan
from workbench.types.sizes import format_bytes, parse_bytes

_FALLBACK_CONTEXT = 8192  # for models that state no limit
_SHARED_MEMORY_KV_TOKENS = 32_768  # idle prefixes fill any cache in time, and the notebook needs RAM too
_LLAMA_CPP_KV_TOKENS = 16_384  # it takes all of its cache at once
_LLAMA_CPP_MAX_SEQUENCES = 256
_GPU_SCRATCH_BYTES = 10**9  # for activations and the libraries themselves


def make_plan(
    checkpoint: Checkpoint,
    facts: Facts,
    hardware: Hardware,
    options: LaunchOptions,
    engine: str = "transformers",
    *,
    tune: bool = True,
) -> Plan:
    notes: list[str] = []
    devices = _choose_devices(hardware, options, engine)
    device, gpu_layers = devices[0], None
    free = device.free_bytes
    if device.id != "cpu":
        free = len(devices) * max(0, devices[-1].free_bytes - _GPU_SCRATCH_BYTES)
    if engine == "llama.cpp":
        gpu_layers, free = _split_layers(facts, hardware, device, free, options, notes)
    _check_quantize(engine, facts, device, options, notes)
    _check_engine_limits(engine, device, options, notes)
    cap = parse_bytes(options.memory) if options.memory else free
    budget = min(cap, free)
    dtype = (
        "float16"
        if checkpoint.is_gguf
        else options.dtype or _choose_dtype(device, facts, options, budget, notes)
    )
    width = 4 if dtype == "float32" else 2
    quantization = options.quantize or facts.quantization
    weights_bytes, token_bytes = _weights_bytes(facts, options, width), facts.kv_values_per_token * width
    token_bytes *= max(1, len(devices) // (facts.num_kv_heads or len(devices)))  # each GPU needs a whole head
    room = budget - weights_bytes
    if room < 2 * BLOCK_TOKENS * token_bytes:
        raise LaunchError(
            f"The weights need {format_bytes(weights_bytes)} in {quantization or dtype}, and {device.id} has "
            f"{format_bytes(budget)} {'under --memory' if cap < free else 'free'}.",
            "Allow more memory, stop another model, or choose a smaller one.",
        )

    is_cuda = device.id.startswith("cuda")
    max_batch = options.max_batch or (64 if is_cuda else 32)
    context = _choose_context(facts, options)
    if options.kv_tokens:
        kv_tokens = _whole_blocks(options.kv_tokens)
    else:
        # Machines are shared: without a cap, leave half of what the weights leave.
        share = min(room, (free - weights_bytes) // (1 if options.memory else 2))
        affordable = max(1, share // token_bytes // BLOCK_TOKENS) * BLOCK_TOKENS
        wanted = max_batch * context if is_cuda else max(context, _SHARED_MEMORY_KV_TOKENS)
        if engine == "llama.cpp" and not options.memory:
            wanted = min(wanted, _LLAMA_CPP_KV_TOKENS)
        kv_tokens = _whole_blocks(max(min(wanted, affordable), options.context or 1))
    if kv_tokens * token_bytes > room:
        raise LaunchError(
            f"A KV cache of {kv_tokens} tokens needs {format_bytes(kv_tokens * token_bytes)}, and the "
            f"weights leave {format_bytes(room)}.",
            f"Keep --context and --kv-tokens below {room // token_bytes // BLOCK_TOKENS * BLOCK_TOKENS}.",
        )
    if context > kv_tokens:
        if options.context:
            raise InputError(
                f"A context of {context} tokens does not fit a KV cache of {kv_tokens}.",
                "Raise --kv-tokens or lower --context.",
            )
        notes.append(
            f"The context is {kv_tokens:,} tokens, not {context:,}: the cache holds no more. See --context."
        )

    return Plan(
        checkpoint=checkpoint,
        engine=engine,
        in_kernel=bool(options.in_kernel),
        device=device.id,
        dtype=dtype,
        num_threads=hardware.num_cores,
        context=min(context, kv_tokens),
        kv_tokens=kv_tokens,
        weights_bytes=weights_bytes,
        kv_bytes=kv_tokens * token_bytes,
        max_batch=max_batch,
        # Running streams pause for a whole step, and a CPU gains nothing from longer ones.
        max_step_tokens=options.max_step_tokens or {"cpu": 256, "mps": 512}.get(device.id, 2048),
        prefix_cache=options.prefix_cache,
        tune=tune,
        notes=tuple(notes),
        options=options,
        quantization=quantization,
        gpu_layers=gpu_layers,
        devices=devices,
        is_greedy=facts.is_greedy,
    )


def _whole_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS) * BLOCK_TOKENS


def _weights_bytes(facts: Facts, options: LaunchOptions, width: int) -> int:
    if options.quantize:  # a bit more for the scales, and for the layers that stay as they are
        return facts.num_parameters * (int(options.quantize[0]) + 1) // 8
    return facts.stored_bytes if facts.quantization else facts.num_parameters * width


def _choose_devices(hardware: Hardware, options: LaunchOptions, engine: str) -> tuple[Device, ...]:
    """The freest first."""
    asked, count = options.device, options.tensor_parallel or 1
    gpus = [gpu for gpu in hardware.accelerators if gpu.id != "mps" or engine not in ("vllm", "sglang")]
    if asked == "cpu" or (asked is None and (not gpus or options.gpu_layers == 0)):
        return (hardware.cpu,)
    matching = [gpu for gpu in gpus if asked in (None, gpu.id, gpu.id.partition(":")[0])]
    if not matching:
        available = ", ".join(device.id for device in (hardware.cpu, *gpus))
        raise LaunchError(f"{engine} finds no device {asked} on this machine.", f"Choose from: {available}.")
    if len(matching) < count:
        found = ", ".join(gpu.id for gpu in matching)
        raise LaunchError(f"{count} GPUs are needed, and {engine} has {found}.", "Lower --tensor-parallel.")
    return tuple(sorted(matching, key=lambda gpu: -gpu.free_bytes)[:count])


def _split_layers(
    facts: Facts, hardware: Hardware, device: Device, usable: int, options: LaunchOptions, notes: list[str]
) -> tuple[int | None, int]:
    """How many layers llama.cpp puts on the GPU, and the memory that the whole model then has."""
    if device.id == "cpu":
        if options.gpu_layers:
            raise LaunchError(
                "--gpu-layers needs a GPU, and llama.cpp runs on the CPU here.",
                "Leave it out, or build llama-cpp-python for your GPU.",
            )
        return 0, usable
    num_layers = facts.num_layers + 1  # and the output
    kv_tokens = options.kv_tokens or options.context or min(facts.max_context or _FALLBACK_CONTEXT, 4096)
    needed = facts.stored_bytes + 2 * 2 * facts.kv_values_per_token * kv_tokens  # the cache gets half
    on_gpu = usable * num_layers // needed if options.gpu_layers is None else options.gpu_layers
    if on_gpu >= num_layers:
        return None, usable
    notes.append(f"{on_gpu} of its {num_layers} layers are on {device.id}, and the rest on the CPU.")
    if device.id == "mps":  # one memory
        return on_gpu, hardware.cpu.free_bytes
    by_cpu = hardware.cpu.free_bytes * num_layers // (num_layers - on_gpu)
    return on_gpu, min(by_cpu, usable * num_layers // on_gpu) if on_gpu else by_cpu


def _check_quantize(
    engine: str, facts: Facts, device: Device, options: LaunchOptions, notes: list[str]
) -> None:
    if not options.quantize or engine == "mlx":
        return
    stored = "a GGUF version of the model, which llama.cpp runs"
    if device.id == "mps" or (device.id == "cpu" and engine != "transformers"):
        able = "--engine mlx" if device.id == "mps" else stored
        raise LaunchError(f"{engine} cannot quantise on {device.id}.", f"Use {able}.")
    if engine == "sglang" and options.quantize == "4bit":
        raise LaunchError(
            "SGLang cannot quantise to 4 bits as it loads.", f"Use an AWQ version, or {stored}."
        )
    if facts.has_experts and (engine == "transformers" or options.quantize == "4bit"):
        raise LaunchError(
            f"{engine} would leave this model's experts, most of its weights, as they are.",
            f"Use an AWQ version, or {stored}.",
        )
    if device.id == "cpu":
        notes.append("Quantised by bitsandbytes, it is slow on a CPU: llama.cpp runs a GGUF version faster.")


def _check_engine_limits(engine: str, device: Device, options: LaunchOptions, notes: list[str]) -> None:
    if engine == "llama.cpp" and (options.max_batch or 0) > _LLAMA_CPP_MAX_SEQUENCES:
        raise InputError(
            f"llama.cpp runs at most {_LLAMA_CPP_MAX_SEQUENCES} requests at once.", "Lower --max-batch."
        )
    if engine == "vllm" and options.engine == "auto":
        notes.append("vLLM shows no steps and no KV map: those need --engine transformers.")
    if engine == "mlx" and device.id == "cpu":
        notes.append("MLX is slow on a CPU: transformers and llama.cpp are many times faster there.")


def _choose_dtype(
    device: Device, facts: Facts, options: LaunchOptions, budget: int, notes: list[str]
) -> DType:
    if device.id == "cpu":
        if _weights_bytes(facts, options, 4) < 0.9 * budget:
            return "float32"  # most CPUs emulate 16-bit arithmetic, several times slower
        notes.append("It runs in bfloat16, which is slow on most CPUs, because float32 would not fit.")
        return "bfloat16"
    if device.fast_bfloat16 and facts.stored_dtype != "float16":
        return "bfloat16"
    if facts.stored_dtype == "bfloat16":
        notes.append("It runs in float16, because this GPU has no fast bfloat16.")
    return "float16"


def _choose_context(facts: Facts, options: LaunchOptions) -> int:
    if options.context and facts.max_context and options.context > facts.max_context:
        raise InputError(
            f"A context of {options.context} tokens is more than the model's {facts.max_context}.",
            "Lower --context.",
        )
    return options.context or facts.max_context or _FALLBACK_CONTEXT
