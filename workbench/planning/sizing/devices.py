"""Which devices a model goes on, and what each engine cannot do there."""

from workbench.types.errors import InputError, LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Device, Hardware, ModelMetadata

_LLAMA_CPP_MAX_SEQUENCES = 256


def choose_devices(hardware: Hardware, options: LaunchOptions, engine: str) -> tuple[Device, ...]:
    """The freest first."""
    asked, count = options.device, options.num_parts
    gpus = [gpu for gpu in hardware.accelerators if gpu.id != "mps" or engine not in ("vllm", "sglang")]
    if asked == "cpu" or (asked is None and (not gpus or options.gpu_layers == 0)):
        return (hardware.cpu,)
    listed = asked.split(",") if asked and "," in asked else []
    matching = [gpu for gpu in gpus if gpu.id in listed or asked in (None, gpu.id, gpu.id.partition(":")[0])]
    if len(set(listed)) < len(listed):
        raise InputError(f"--device names a card twice: {asked}.", "Name each once.")
    if not matching or len(matching) < len(listed):
        asked = min(set(listed) - {gpu.id for gpu in gpus}, default=asked)
        available = ", ".join(device.id for device in (hardware.cpu, *gpus))
        raise LaunchError(f"{engine} finds no device {asked} on this machine.", f"Choose from: {available}.")
    if listed and not options.replicas:
        _check_listed(len(listed), options, engine)
        count = len(listed)
    if len(matching) < count:
        found = ", ".join(gpu.id for gpu in matching)
        raise LaunchError(
            f"{count} GPUs are needed, and {engine} has {found}.",
            "Lower --tensor-parallel or --pipeline-parallel.",
        )
    return tuple(sorted(matching, key=lambda gpu: -gpu.free_bytes)[:count])


def _check_listed(count: int, options: LaunchOptions, engine: str) -> None:
    if engine not in ("transformers", "vllm", "sglang"):
        raise LaunchError(
            f"{engine} runs on one card here.", "Name one, or give each a model with --replicas."
        )
    if count % options.num_parts or (options.tensor_parallel and count != options.num_parts):
        raise InputError(
            f"--device names {count} cards, and the model is split into {options.num_parts} parts.",
            "Make --tensor-parallel times --pipeline-parallel their number.",
        )


def check_divisible(metadata: ModelMetadata, tensor_parallel: int, pipeline_parallel: int) -> None:
    """Each card needs whole attention heads, and each stage a layer."""

    def fits(count: int) -> bool:
        kv_heads = metadata.num_kv_heads or count
        return (metadata.num_heads or count) % count == 0 and 0 in (kv_heads % count, count % kv_heads)

    if not fits(tensor_parallel):
        possible = [str(count) for count in range(2, 17) if fits(count)]
        kv_heads = f" and {metadata.num_kv_heads} KV heads" * bool(metadata.num_kv_heads)
        raise InputError(
            f"Its {metadata.num_heads} attention heads{kv_heads} cannot be divided among {tensor_parallel}.",
            "Divide its layers with --pipeline-parallel"
            + f", or use --tensor-parallel {' or '.join(possible)}" * bool(possible)
            + ".",
        )
    if pipeline_parallel > metadata.num_layers:
        raise InputError(
            f"The model has {metadata.num_layers} layers, too few for {pipeline_parallel} stages.",
            "Use fewer.",
        )


def split_layers(
    metadata: ModelMetadata,
    hardware: Hardware,
    device: Device,
    usable: int,
    options: LaunchOptions,
    notes: list[str],
) -> tuple[int | None, int]:
    """How many layers llama.cpp puts on the GPU, and the memory that the whole model then has."""
    if device.id == "cpu":
        if options.gpu_layers:
            raise LaunchError(
                "--gpu-layers needs a GPU, and llama.cpp runs on the CPU here.",
                "Leave it out, or build llama-cpp-python for your GPU.",
            )
        return 0, usable
    num_layers = metadata.num_layers + 1  # and the output
    kv_tokens = options.kv_tokens or options.context or min(metadata.max_context or 4096, 4096)
    needed = metadata.stored_bytes + 2 * 2 * metadata.kv_values_per_token * kv_tokens  # the cache gets half
    on_gpu = usable * num_layers // needed if options.gpu_layers is None else options.gpu_layers
    if on_gpu >= num_layers:
        return None, usable
    notes.append(f"{on_gpu} of its {num_layers} layers are on {device.id}, and the rest on the CPU.")
    if device.id == "mps":  # one memory
        return on_gpu, hardware.cpu.free_bytes
    by_cpu = hardware.cpu.free_bytes * num_layers // (num_layers - on_gpu)
    return on_gpu, min(by_cpu, usable * num_layers // on_gpu) if on_gpu else by_cpu


def check_quantize(
    engine: str, metadata: ModelMetadata, device: Device, options: LaunchOptions, notes: list[str]
) -> None:
    if not options.quantize or engine == "mlx":
        return
    stored = "a GGUF version of the model, which llama.cpp runs"
    if device.id == "mps" or (device.id == "cpu" and engine != "transformers"):
        able = "--engine mlx" if device.id == "mps" else stored
        raise LaunchError(f"{engine} cannot quantize on {device.id}.", f"Use {able}.")
    if engine == "sglang" and options.quantize == "4bit":
        raise LaunchError(
            "SGLang cannot quantize to 4 bits as it loads.", f"Use an AWQ version, or {stored}."
        )
    if metadata.has_experts and (engine == "transformers" or options.quantize == "4bit"):
        raise LaunchError(
            f"{engine} would leave this model's experts, most of its weights, as they are.",
            f"Use an AWQ version, or {stored}.",
        )
    if device.id == "cpu":
        notes.append("Quantized by bitsandbytes, it is slow on a CPU: llama.cpp runs a GGUF version faster.")


def check_engine_limits(
    engine: str, device: Device, options: LaunchOptions, notes: list[str], *, is_gguf: bool
) -> None:
    if engine == "vllm" and is_gguf:
        notes.append(
            "vLLM reads GGUF only through its vllm-gguf-plugin, slowly, and often fails with it on several "
            "GPUs. --engine llama.cpp is made for this file."
        )
    if engine == "llama.cpp" and (options.max_batch or 0) > _LLAMA_CPP_MAX_SEQUENCES:
        raise InputError(
            f"llama.cpp runs at most {_LLAMA_CPP_MAX_SEQUENCES} requests at once.", "Lower --max-batch."
        )
    if engine == "vllm" and options.engine == "auto":
        notes.append("vLLM shows no steps and no KV map: those need --engine transformers.")
    if engine == "mlx" and device.id == "cpu":
        notes.append("MLX is slow on a CPU: transformers and llama.cpp are many times faster there.")
