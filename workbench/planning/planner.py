"""Choose device, dtype and sizes. A pure function of the facts, the hardware and the options."""

from workbench.types.errors import InputError, LaunchError
from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import BLOCK_TOKENS, Checkpoint, Device, Facts, Hardware, Plan
from workbench.types.sizes import format_bytes, parse_bytes

_FALLBACK_CONTEXT = 8192  # for models that state no limit
_SHARED_MEMORY_KV_TOKENS = 32_768  # idle prefixes fill any cache in time, and the notebook needs RAM too


def make_plan(
    checkpoint: Checkpoint, facts: Facts, hardware: Hardware, options: LaunchOptions, *, tune: bool = True
) -> Plan:
    notes: list[str] = []
    device = _choose_device(hardware, options.device)
    cap = parse_bytes(options.memory) if options.memory else device.free_bytes
    budget = min(cap, device.free_bytes)
    dtype = options.dtype or _choose_dtype(device, facts, budget, notes)
    width = 4 if dtype == "float32" else 2
    weights_bytes, token_bytes = facts.num_parameters * width, facts.kv_values_per_token * width
    room = budget - weights_bytes
    if room < 2 * BLOCK_TOKENS * token_bytes:
        raise LaunchError(
            f"The weights need {format_bytes(weights_bytes)} in {dtype}, and {device.id} has "
            f"{format_bytes(budget)} {'under --memory' if cap < device.free_bytes else 'free'}.",
            "Allow more memory, stop another model, or choose a smaller one.",
        )

    is_cuda = device.id.startswith("cuda")
    max_batch = options.max_batch or (64 if is_cuda else 32)
    context = _choose_context(facts, options)
    if options.kv_tokens:
        kv_tokens = _whole_blocks(options.kv_tokens)
    else:
        # Machines are shared: without a cap, leave half of what the weights leave.
        share = min(room, (device.free_bytes - weights_bytes) // (1 if options.memory else 2))
        affordable = max(1, share // token_bytes // BLOCK_TOKENS) * BLOCK_TOKENS
        wanted = max_batch * context if is_cuda else max(context, _SHARED_MEMORY_KV_TOKENS)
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
        notes.append(f"The context is {kv_tokens:,} tokens, not {context:,}: the KV cache holds no more.")

    return Plan(
        checkpoint=checkpoint,
        engine="transformers",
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
    )


def _whole_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS) * BLOCK_TOKENS


def _choose_device(hardware: Hardware, asked: str | None) -> Device:
    if asked == "cpu" or (asked is None and not hardware.accelerators):
        return hardware.cpu
    matching = [gpu for gpu in hardware.accelerators if asked in (None, gpu.id, gpu.id.partition(":")[0])]
    if not matching:
        available = ", ".join(device.id for device in (hardware.cpu, *hardware.accelerators))
        raise LaunchError(f"torch finds no device {asked} on this machine.", f"Choose from: {available}.")
    return max(matching, key=lambda gpu: gpu.free_bytes)


def _choose_dtype(device: Device, facts: Facts, budget: int, notes: list[str]) -> DType:
    if device.id == "cpu":
        if facts.num_parameters * 4 < 0.9 * budget:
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
