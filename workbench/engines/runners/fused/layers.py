"""A fused decoder layer is a short series of the kernels' jobs, over buffers that all layers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from workbench.engines.runners.forward_batch import Window
from workbench.engines.runners.interventions import Interventions
from workbench.engines.runners.kernels.cpu import formats, jobs
from workbench.engines.runners.kernels.cpu.attention import Heads, KVPages, attention_jobs
from workbench.engines.runners.kernels.cpu.linear import LinearMethod, PackedMatrix, widened
from workbench.engines.runners.kernels.cpu.pool import (
    Arguments,
    Array,
    Job,
    Program,
    ThreadPool,
    address,
    zeros,
)
from workbench.types.internals import LENS, PATTERN, Internals, split_point

PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_NORMS = {"input_layernorm": "before attention", "self_attn.q_norm": "query", "self_attn.k_norm": "key"}
_LLAMA_NORMS = _NORMS | {"post_attention_layernorm": "before MLP"}
_GEMMA_NORMS = _NORMS | {
    "post_attention_layernorm": "after attention",
    "pre_feedforward_layernorm": "before MLP",
    "post_feedforward_layernorm": "after MLP",
}


class LayerSettings(Struct, frozen=True, kw_only=True):
    """LayerSettings holds all that a layer's result depends on, but for its tensors and its rotations."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    epsilon: float
    activation: int
    window: int  # or 0
    kind: str  # layers of one kind have the same rotations
    is_gemma: bool  # it also normalizes what it adds, and its norms' weights are stored less 1

    @property
    def own_window(self) -> Window | None:
        return Window(self.window) if self.window else None

    @property
    def norms(self) -> dict[str, str]:
        """Return the place of each norm that the layer may have, by its name in a checkpoint."""
        return _GEMMA_NORMS if self.is_gemma else _LLAMA_NORMS

    @property
    def tensor_names(self) -> set[str]:
        """Return the names of all tensors that the layer may have."""
        linears = [name for names in PROJECTIONS.values() for name in names]
        return {f"{name}.weight" for name in (*linears, *self.norms)} | {f"{name}.bias" for name in linears}

    def norm_weight(self, stored: Array, size: int) -> Array:
        if stored.shape != (size,):
            raise ValueError("the shapes of its weights do not fit each other")
        return widened(stored) + np.float32(self.is_gemma)


class PackedLayer:
    """A PackedLayer holds one layer's weights. It keeps nothing of the arrays that it is made from."""

    def __init__(self, settings: LayerSettings, tensors: Mapping[str, Array], method: LinearMethod) -> None:
        def pack(part: str, activation: int = jobs.PLAIN) -> PackedMatrix:
            weights = [tensors[f"{name}.weight"] for name in PROJECTIONS[part]]
            return method.pack(
                weights, [tensors.get(f"{name}.bias") for name in PROJECTIONS[part]], activation
            )

        self.settings = settings
        self.qkv, self.out, self.down = pack("qkv"), pack("out"), pack("down")
        self.gate_up = pack("gate_up", settings.activation)
        self.size = self.qkv.num_inputs
        self.norms = {
            place: settings.norm_weight(
                stored, settings.head_size if place in ("query", "key") else self.size
            )
            for name, place in settings.norms.items()
            if (stored := tensors.get(f"{name}.weight")) is not None
        }
        query_size, key_size = (n * settings.head_size for n in (settings.num_heads, settings.num_kv_heads))
        # The kernels trust these sizes.
        if (
            (self.qkv.num_outputs, self.out.num_inputs) != (query_size + 2 * key_size, query_size)
            or {self.out.num_outputs, self.gate_up.num_inputs, self.down.num_outputs} != {self.size}
            or self.down.num_inputs != self.gate_up.num_outputs
            or settings.head_size % 2
        ):
            raise ValueError("the shapes of its weights do not fit each other")

    @property
    def matrices(self) -> list[PackedMatrix]:
        return [self.qkv, self.out, self.gate_up, self.down]


@dataclass(frozen=True)
class Buffers:
    """Buffers has a row for each token of a step. The first three can be read between layers."""

    residual: Array
    attention_output: Array
    mlp_output: Array
    normalized: Array
    heads: Array
    mixed: Array
    inner: Array
    rounded: Array  # the inputs of a quantized matrix
    addend: Array  # what adapters add to a matrix's outputs
    adapter_tables: Array  # as `jobs.LORA_ARGUMENTS` has them, with the next
    adapter_order: Array
    rotations: dict[str, Array]  # by kind of layer: the cosines of half a head, then the sines


class _Stages(NamedTuple):
    """A layer's jobs are cut where something is read. Behind attention, no row depends on another."""

    attention: list[Job]
    output: list[Job]  # it ends with attn_out
    mlp: list[Job]  # with mlp_out
    addition: list[Job]  # with resid_post


_NUM_STAGES = len(_Stages._fields)
_STAGES_BEFORE = {"resid_pre": 0, PATTERN: 1, "attn_out": 2, "mlp_out": 3, "resid_post": 4}
_PARTS = [name for names in PROJECTIONS.values() for name in names]
_MAX_PROGRAMS = 1024


def part_index(layer: int, name: str) -> int:
    """Return the place of a linear layer in an adapter's table."""
    return layer * len(_PARTS) + _PARTS.index(name)


class FusedLayers:
    """FusedLayers runs a model's layers on the residual stream in its buffers."""

    def __init__(self, pool: ThreadPool, layers: Sequence[PackedLayer]) -> None:
        sizes = {(layer.settings.head_size, *(m.num_outputs for m in layer.matrices)) for layer in layers}
        if len(sizes) > 1:
            raise ValueError("its layers differ in size")
        self.layers, self.pool = layers, pool
        self._pages: KVPages | None = None
        self._programs: dict[tuple[range, frozenset[str]], Program] = {}  # by stages and adapted matrices
        self._num_rows = 0
        self.buffers = self._allocate(0)

    def begin(self, pages: KVPages, num_rows: int) -> Buffers:
        """Prepare for a step, whose layout the pages have. The caller fills residual and rotations."""
        if pages is not self._pages or num_rows > len(self.buffers.residual):
            self._pages, self.buffers, self._programs = pages, self._allocate(2 * num_rows), {}
            self._stages: dict[frozenset[str], list[list[Job]]] = {}
            attention, *rest = self._stages_with(frozenset())[-_NUM_STAGES:]
            self._last = Program(attention), Program([job for stage in rest for job in stage])
        self._num_rows = num_rows
        return self.buffers

    def run(self, layers: range) -> None:
        """Run some layers on all rows, in one call."""
        self._run_stages(range(_NUM_STAGES * layers.start, _NUM_STAGES * layers.stop), frozenset())

    def run_with(self, layers: range, step: Interventions) -> None:
        """Run some layers on all rows, with their adapters, and stop at each point that the step names."""
        buffers, count = self.buffers, self._num_rows
        adapted = frozenset(name for adapter in step.adapters for name in adapter.matrices)
        if adapted:
            buffers.adapter_tables[:count] = 0
            for adapter, rows in step.adapters.items():
                buffers.adapter_tables[rows] = adapter.address
            buffers.adapter_order[:count] = buffers.adapter_tables[:count].argsort(kind="stable")
        outputs = {"attn_out": buffers.attention_output, "mlp_out": buffers.mlp_output}
        stops = sorted(
            (layer, _STAGES_BEFORE[kind], kind)
            for kind, layer in map(split_point, step.points)
            if layer in layers
        )
        at = _NUM_STAGES * layers.start
        for layer, num_stages, kind in stops:
            self._run_stages(range(at, at := _NUM_STAGES * layer + num_stages), adapted)
            if kind == PATTERN:
                self._read_pattern(layer, step)
            else:
                step.visit(f"{kind}.{layer}", outputs.get(kind, buffers.residual)[:count])
        self._run_stages(range(at, _NUM_STAGES * layers.stop), adapted)

    @property
    def internals(self) -> Internals:
        first, count = self.layers[0], len(self.layers)
        points = frozenset(f"{kind}.{layer}" for kind in (*_STAGES_BEFORE, LENS) for layer in range(count))
        return Internals(
            num_layers=count, hidden_size=first.size, num_heads=first.settings.num_heads, points=points
        )

    def run_last(self, wanted: list[int]) -> Array:
        """Run the last layer, and return the wanted rows. Of the others, only the KV is computed."""
        self.pool.run(self._last[0], self._num_rows)
        for buffer in (self.buffers.residual, self.buffers.mixed):
            buffer[: len(wanted)] = buffer[wanted]
        self.pool.run(self._last[1], len(wanted))
        return self.buffers.residual[: len(wanted)]

    def _run_stages(self, stages: range, adapted: frozenset[str]) -> None:
        if not stages:
            return
        if (stages, adapted) not in self._programs:
            if len(self._programs) == _MAX_PROGRAMS:
                self._programs.clear()
            own = self._stages_with(adapted)[stages.start : stages.stop]
            self._programs[stages, adapted] = Program([job for stage in own for job in stage])
        self.pool.run(self._programs[stages, adapted], self._num_rows)

    def _stages_with(self, adapted: frozenset[str]) -> list[list[Job]]:
        if adapted not in self._stages:
            self._stages[adapted] = [
                stage for index in range(len(self.layers)) for stage in self._jobs_of(index, adapted)
            ]
        return self._stages[adapted]

    def _read_pattern(self, layer: int, step: Interventions) -> None:
        """Attention has left its queries and keys in their buffer, normalized and rotated."""
        settings = self.layers[layer].settings
        heads = self.buffers.heads[: self._num_rows].reshape(self._num_rows, -1, settings.head_size)
        queries, keys, _ = np.split(
            heads, [settings.num_heads, settings.num_heads + settings.num_kv_heads], 1
        )
        step.read_pattern(f"{PATTERN}.{layer}", queries, keys, settings.scale, settings.own_window)

    def _allocate(self, num_rows: int) -> Buffers:
        def rows(size: int) -> Array:
            return zeros(num_rows * size).reshape(num_rows, size)

        first = self.layers[0]
        sizes = [first.size] * 4 + [first.qkv.num_outputs, first.out.num_inputs, first.down.num_inputs]
        kinds = {layer.settings.kind for layer in self.layers}
        residual, attention_output, mlp_output, normalized, heads, mixed, inner = map(rows, sizes)
        rotations = {kind: rows(first.settings.head_size) for kind in kinds}
        rounded = zeros(num_rows * formats.rounded_row_bytes(max(sizes)), np.uint8)
        addend = zeros(num_rows * max(matrix.width for matrix in first.matrices))
        tables, order = zeros(num_rows, np.int64), zeros(num_rows, np.int64)
        return Buffers(
            residual,
            attention_output,
            mlp_output,
            normalized,
            heads,
            mixed,
            inner,
            rounded,
            addend,
            tables,
            order,
            rotations,
        )

    def _jobs_of(self, index: int, adapted: frozenset[str]) -> _Stages:
        layer, buffers, pages = self.layers[index], self.buffers, self._pages
        assert pages
        settings, norms, size = layer.settings, layer.norms, layer.settings.head_size

        def norm(update: Array | None, after: str, before: str) -> Job:
            return jobs.NORM, Arguments(
                jobs.NORM_ARGUMENTS,
                residual=buffers.residual,
                update=update,
                update_weight=norms.get(after),
                weight=norms.get(before),
                outputs=buffers.normalized,
                size=layer.size,
                epsilon=settings.epsilon,
            )

        def linear(name: str, inputs: Array, outputs: Array) -> list[Job]:
            matrix: PackedMatrix = getattr(layer, name)
            if name not in adapted:
                return matrix.jobs_for(inputs, outputs, buffers.rounded)
            lora = Arguments(
                jobs.LORA_ARGUMENTS,
                tables=buffers.adapter_tables,
                order=buffers.adapter_order,
                first_part=part_index(index, PROJECTIONS[name][0]),
                num_parts=len(PROJECTIONS[name]),
                inputs=inputs,
                num_inputs=matrix.num_inputs,
                addend=buffers.addend,
                width=matrix.width,
            )
            return [(jobs.LORA, lora), *matrix.jobs_for(inputs, outputs, buffers.rounded, buffers.addend)]

        heads = Heads(settings.num_heads, settings.num_kv_heads, size, size)
        attention = pages.layer(index, heads, settings.own_window)
        keys = address(buffers.heads) + 4 * settings.num_heads * size
        attention.update(
            queries=buffers.heads,
            keys=keys,
            values=keys + 4 * settings.num_kv_heads * size,
            outputs=buffers.mixed,
            **dict.fromkeys(("query_stride", "key_stride", "value_stride"), layer.qkv.num_outputs),
            query_weight=norms.get("query"),
            key_weight=norms.get("key"),
            rotations=buffers.rotations[settings.kind],
            scale=settings.scale,
            epsilon=settings.epsilon,
        )
        return _Stages(
            [
                norm(None, "", "before attention"),
                *linear("qkv", buffers.normalized, buffers.heads),
                *attention_jobs(attention),
            ],
            linear("out", buffers.mixed, buffers.attention_output),
            [
                norm(buffers.attention_output, "after attention", "before MLP"),
                *linear("gate_up", buffers.normalized, buffers.inner),
                *linear("down", buffers.inner, buffers.mlp_output),
            ],
            [norm(buffers.mlp_output, "after MLP", "")],
        )
