"""Estimate how much memory a model will take. `benchmarks.memory` compares this with measurements."""

from workbench.engines.specs.spec import EngineSpec
from workbench.planning.sizing.precision import weight_format
from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import LEAN_FAMILIES, Device, Hardware, ModelMetadata

_GPU_RUNTIME_BYTES = 10**9


def width(dtype: DType) -> int:
    """Return the bytes that one value of `dtype` takes."""
    return 4 if dtype == "float32" else 2


def runtime_bytes(spec: EngineSpec, hardware: Hardware, device: Device) -> int:
    """Return the memory for the libraries themselves, and a step's activations."""
    if device.id != "cpu":
        return _GPU_RUNTIME_BYTES
    return spec.cpu_runtime_bytes + (spec.cuda_library_bytes if hardware.is_cuda_build else 0)


def loading_bytes(
    spec: EngineSpec, metadata: ModelMetadata, device: Device, options: LaunchOptions, dtype: DType
) -> int:
    """Return the size of the weights before any packing."""
    if not options.quantize:
        is_packed = metadata.quantization and weight_format(spec, metadata).stays_packed(device)
        return metadata.stored_bytes if is_packed else metadata.num_parameters * width(dtype)
    whole = (
        0 if spec.quantizer.shrinks_embeddings else metadata.embedding_parameters + metadata.head_parameters
    )
    half_bits = 2 * int(options.quantize[0]) + 1  # half a bit is for the scales
    return whole * width(dtype) + (metadata.num_parameters - whole) * half_bits // 16


def narrow_dtype(metadata: ModelMetadata, options: LaunchOptions) -> DType | None:
    """Return the 16-bit dtype in which a model can stay until it is packed, or None.

    Only the known families qualify: the code of others rounds its constants to that dtype.
    """
    is_known = metadata.model_type in [name.lower() for name in LEAN_FAMILIES] and not metadata.has_own_code
    if not is_known or not metadata.is_one_dtype or options.adapter or metadata.stored_dtype == "float32":
        return None
    return "float16" if metadata.stored_dtype == "float16" else "bfloat16"


def packed_bytes(metadata: ModelMetadata, options: LaunchOptions) -> int:
    """Return the size of the weights once they are packed.

    In float32 on a CPU, linear layers that were stored in 16 bits go back to that. A tied output layer
    becomes a copy of its own.
    """
    unpacked = metadata.embedding_parameters + metadata.expert_parameters + metadata.vision_parameters
    tied = 0 if metadata.head_parameters else metadata.embedding_parameters
    linear_bytes = _packed_width(metadata, options) * (metadata.num_parameters - unpacked + tied)
    return (2 if narrow_dtype(metadata, options) else 4) * unpacked + linear_bytes


def packing_bytes(metadata: ModelMetadata, options: LaunchOptions) -> int:
    """Return the peak size of the weights while they are being packed."""
    if narrow_dtype(metadata, options):  # the output layer, which is the largest, passes through float32
        return packed_bytes(metadata, options) + 4 * metadata.embedding_parameters
    return 4 * metadata.num_parameters


def slack_bytes(metadata: ModelMetadata, options: LaunchOptions) -> int:
    """Return the padding that the packed kernel adds to the linear layers."""
    return 2 * metadata.packing_slack if _packed_width(metadata, options) == 2 else 0


def _packed_width(metadata: ModelMetadata, options: LaunchOptions) -> int:
    return 4 if metadata.stored_dtype == "float32" or options.adapter else 2
