"""Run decode steps in a few fixed shapes: the batch is padded to a bucket."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from workbench.engines.batching.runner import Chunk
from workbench.engines.diagnosis import is_fatal
from workbench.engines.runners.transformers.attention.fixed import FixedAttention, Kernel
from workbench.engines.runners.transformers.attention.sdpa import SdpaBackend
from workbench.engines.runners.transformers.decode.buffers import DecodeBuffers
from workbench.engines.runners.transformers.decode.graphs import Graphs, Pass
from workbench.engines.runners.transformers.forward import PagedForward
from workbench.engines.runners.transformers.recurrent.mixers import FixedSlots

_LEAST_WIDTH = 256
_MAX_GATHERED_BYTES = 2**27  # in one layer; a graph keeps that memory for good


def bucket_of(num_sequences: int) -> int:
    """Return how many rows a step has: 1, 4, 8, 16, 24 and so on, and from 64 on a multiple of 32."""
    step = 1 if num_sequences == 1 else 4 if num_sequences <= 4 else 8 if num_sequences <= 64 else 32
    return -(-num_sequences // step) * step


class FixedDecode:
    """This Forward runs a step of single tokens at a fixed shape, and gives any other step to `plain`.

    Both use the same KV cache, which `plain` must have allocated. With `graphs`, each shape is captured
    when it is first needed. `log` hears of a capture that fails; without it, that raises.
    """

    def __init__(
        self, plain: PagedForward, max_batch: int, kernel: Kernel | None = None, graphs: Graphs | None = None
    ) -> None:
        if plain.is_spread:
            raise ValueError("its layers are on several devices")
        if plain.long_rope.threshold is not None:
            raise ValueError("LongRoPE makes each step depend on the sequences' lengths")
        if not isinstance(plain.backend, SdpaBackend):
            raise ValueError("the CPU kernels hold its cache")
        self.log: Callable[[str], None] | None = None
        self._plain, self._kernel, self._graphs = plain, kernel, graphs
        self._kv_pools = pools = plain.backend.kv_pools
        self._token_bytes = max(pool.token_bytes for pool in pools.values())
        self._max_rows = bucket_of(max(2, max_batch))
        self._buffers = DecodeBuffers(
            self._max_rows,
            (pools[False].padding_block, pools[True].padding_block),
            plain.mixers.padding_slot if plain.mixers else 0,
            plain.device,
        )
        self._passes: dict[tuple[int, int], Pass] = {}
        self._logits: Tensor | None = None  # all graphs write here, so that none keeps memory of its own

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        if not (shape := self._shape_of(chunks)):
            return self._plain(chunks)
        with self._on_its_device():
            if shape not in self._passes:
                self._passes[shape] = self._prepare(*shape)
            self._buffers.fill(chunks, shape[0])
            logits = self._passes[shape]()
        if mixers := self._plain.mixers:
            mixers.keep_copies(chunks)
        return logits[: len(chunks)]

    def prepare_largest(self) -> None:
        """Capture the largest shape now. Later graphs then fit into its memory, and do not add their own."""
        width = 0
        if self._token_bytes and not self._kernel:
            fitting = _MAX_GATHERED_BYTES // (self._max_rows * self._token_bytes)
            width = 1 << max(1, min(fitting, self._kv_pools[False].num_slots)).bit_length() - 1
        with self._on_its_device():
            self._passes[self._max_rows, width] = self._prepare(self._max_rows, width)

    def _on_its_device(self) -> AbstractContextManager[object]:
        """Triton and graphs work on the current device."""
        device = self._plain.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def _shape_of(self, chunks: list[Chunk]) -> tuple[int, int] | None:
        """Return a step's rows and gathered tokens, or None if it takes the plain path."""
        if not all(map(_is_one_text_token, chunks)):
            return None
        num_rows = bucket_of(len(chunks))
        if self._kernel or not self._token_bytes:
            return num_rows, 0
        width = max(_LEAST_WIDTH, 1 << max(chunk.start for chunk in chunks).bit_length())
        return (num_rows, width) if num_rows * width * self._token_bytes <= _MAX_GATHERED_BYTES else None

    def _prepare(self, num_rows: int, width: int) -> Pass:
        compute = partial(self._compute, num_rows, width)
        if not self._graphs:
            return compute
        self._buffers.fill([], num_rows)  # a pass that warms up must not move any sequence's state on
        try:
            return self._graphs.capture(compute)
        except Exception as error:
            if is_fatal(error) or not self.log:
                raise
            self._graphs = None
            self._passes.clear()  # a graph that is dropped frees workspace that the others use too
            self.log(f"{traceback.format_exc()}A CUDA graph could not be captured, so steps now run eagerly.")
            return compute

    def _compute(self, num_rows: int, width: int) -> Tensor:
        buffers, plain = self._buffers, self._plain
        token_ids, positions = buffers.token_ids[:num_rows], buffers.positions[:num_rows]
        if plain.mixers:
            plain.mixers.begin(FixedSlots(buffers.state_sources[:num_rows], buffers.state_targets[:num_rows]))
        attention = FixedAttention(self._kv_pools, buffers, num_rows, width, self._kernel)
        with plain.step(positions, attention):
            output = plain.model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)
        logits: Tensor = output.logits[0]
        if not self._graphs:
            return logits
        if self._logits is None:
            self._logits = logits.new_empty((self._max_rows, logits.shape[1]))
        return self._logits[:num_rows].copy_(logits)


def _is_one_text_token(chunk: Chunk) -> bool:
    is_single = chunk.end - chunk.start == 1 == len(chunk.logit_positions)
    return (
        is_single and chunk.start > 0 and not (chunk.sequence.mm_inputs or chunk.sequence.has_interventions)
    )
