"""Read a model's metadata from its GGUF headers.

The gguf package's reader builds an object for every token, which takes seconds; this skips the vocabulary.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

from msgspec.structs import replace

from workbench.engines.text.generation_config import read_generation
from workbench.planning.metadata.kv_shape import STATE_WIDTH
from workbench.planning.metadata.tensors import damaged, refuse_lfs_pointer
from workbench.planning.sources import gguf_names
from workbench.planning.sources.files import Files
from workbench.types.errors import LaunchError
from workbench.types.generation import Generation
from workbench.types.plan import ModelMetadata

_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES = 200_000_000
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FILE_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 7: "Q8_0", 15: "Q4_K_M", 17: "Q5_K_M", 18: "Q6_K", 32: "BF16"}
# The names of a generation config, by those under general.sampling.
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
}


class _Header:
    """This parses a GGUF header, from just after its magic and version. It skips arrays of strings."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._room = file, min(size, _MAX_HEADER_BYTES) - 8
        num_tensors, num_settings = self._numbers("Q", 2)
        self.settings = {self._string().decode(): self._value(self._number("I")) for _ in range(num_settings)}
        self.num_parameters = last_start = 0
        for _ in range(num_tensors):
            self._string()
            self.num_parameters += math.prod(self._numbers("Q", self._number("I")))
            self._number("I")
            last_start = max(last_start, self._number("Q"))
        # llama.cpp finds a cut within the last tensor.
        if min(size, _MAX_HEADER_BYTES) - self._room + last_start > size:
            raise ValueError

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string().decode(errors="replace")
        if kind != _ARRAY:
            return self._number(_NUMBERS[kind])
        kind, count = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind], count)
        for _ in range(count):
            self._string() if kind == _STRING else self._value(kind)
        return None

    def _string(self) -> bytes:
        return self._take(int.from_bytes(self._take(8), "little"))

    def _take(self, count: int) -> bytes:
        self._room -= count
        if self._room < 0:
            raise ValueError
        return self._file.read(count)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(layout := f"<{count}{code}", self._take(struct.calcsize(layout)))


def _read_header(files: Files, name: str) -> _Header:
    path = files.where(name)
    with files.open(name) as file:
        refuse_lfs_pointer(path, start := file.read(8))
        if start not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise LaunchError(
                f"{path} is no little-endian GGUF file of version 2 or 3.", "Download or convert it again."
            )
        try:
            return _Header(file, files.size(name))
        except (ValueError, KeyError, OverflowError, RecursionError, struct.error):
            raise damaged(path) from None


def read_gguf_metadata(files: Files) -> ModelMetadata:
    first_shard, headers = files.names[0], [_read_header(files, name) for name in files.names]
    settings = headers[0].settings
    architecture = settings.get("general.architecture")

    def size(key: str) -> Any:
        return settings.get(f"{architecture}.{key}")

    num_layers = size("block_count")
    if (
        not num_layers
        or size("attention.causal") is False
        or settings.get("general.type", "model") != "model"
    ):
        raise LaunchError(
            f"{files.where(first_shard)} is not a causal language model.", "Choose a text generator."
        )
    return ModelMetadata(
        num_parameters=sum(header.num_parameters for header in headers),
        stored_dtype="float16",
        max_context=size("context_length"),
        **_cache_fields(size, num_layers),
        num_layers=num_layers,
        stored_bytes=sum(map(files.size, files.names)),
        model_type=architecture,
        generation=_read_generation(settings, files.where(first_shard)),
        quantization=gguf_names.quantization(first_shard)
        or _FILE_TYPES.get(settings.get("general.file_type", -1), "GGUF"),
    )


def _cache_fields(size: Callable[[str], Any], num_blocks: int) -> dict[str, Any]:
    """Return the fields of ModelMetadata that size llama.cpp's cache. `size` looks up a setting."""

    def of_layer(key: str, layer: int) -> Any:
        return value[layer % len(value)] if isinstance(value := size(key), tuple) else value

    hidden, inner, state_size = (
        size(key) or 0 for key in ("embedding_length", "ssm.inner_size", "ssm.state_size")
    )
    channels = inner + 2 * (size("ssm.group_count") or 0) * state_size
    state = inner * state_size + channels * ((size("ssm.conv_kernel") or 1) - 1)
    state += hidden * ((size("shortconv.l_cache") or 1) - 1)
    num_layers = (
        num_blocks - (size("nextn_predict_layers") or 0) - int(size("attention.shared_kv_layers") or 0)
    )
    num_values = num_states = 0
    for layer in range(num_layers):
        heads = of_layer("attention.head_count", layer) or 0
        kv_heads = heads if (own := of_layer("attention.head_count_kv", layer)) is None else own
        if (layer + 1) % (size("full_attention_interval") or 1):
            kv_heads = 0
        end = "_swa" if of_layer("attention.sliding_window_pattern", layer) is True else ""
        key, value = (
            size(f"attention.{part}_length{end}")
            or size(f"attention.{part}_length")
            or hidden // max(1, heads)
            for part in ("key", "value")
        )
        # A latent serves as both key and value.
        num_values += kv_heads * (key if size("attention.key_length_mla") else key + value)
        num_states += not kv_heads
    # Where no layer lacks attention, each has both.
    return {
        "kv_values_per_token": num_values,
        "state_bytes": (num_states or num_layers) * state * STATE_WIDTH,
    }


def _read_generation(settings: dict[str, Any], where: str) -> Generation:
    """Return the file's sampling settings. One that names none is greedy, as its source model is."""
    given = {key.removeprefix("general.sampling."): value for key, value in settings.items()}
    # A float32 would show as 0.699999988.
    config = {
        name: round(v, 6) if isinstance(v := given.get(key), float) else v for key, name in _SAMPLING.items()
    }
    config["top_k"] = config["top_k"] or None
    samples = config["temperature"] is not None or any(config[name] for name in ("top_p", "top_k", "min_p"))
    unsupported = [key for key in ("mirostat", "xtc_probability") if given.get(key)]
    if config["repetition_penalty"] not in (None, 1) and given.get("penalty_last_n", -1) != -1:
        unsupported.append("penalty_last_n")
    return replace(read_generation(config | {"do_sample": samples}, where), unsupported=tuple(unsupported))
