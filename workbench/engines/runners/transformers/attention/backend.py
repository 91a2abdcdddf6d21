"""An AttentionBackend stores each layer's keys and values, and attends to them, for a packed row."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from workbench.engines.runners.forward_batch import ForwardBatch, Window
from workbench.engines.runners.interventions import Interventions
from workbench.types.internals import PATTERN


@dataclass(frozen=True)
class AttentionParams:
    """AttentionParams says how a layer turns queries and keys into weights."""

    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a logit that takes weight and gives no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


class Attention(Protocol):
    """An Attention serves the layers of one step."""

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Store a layer's new keys and values, and return its output. All are indexed by token and head."""


class AttentionBackend(Attention, Protocol):
    """An AttentionBackend owns the paged KV cache. It allocates a layer's part when it first sees that."""

    @property
    def num_bytes(self) -> int: ...

    def begin(self, batch: ForwardBatch) -> None:
        """Take a step's layout, which serves all layers."""


@dataclass
class Step:
    """A Step is the forward pass in progress."""

    positions: Tensor
    attention: Attention
    windows: list[Window | None]
    interventions: Interventions | None = None
    num_layers_seen: int = 0


# Not a keyword argument of the model: some layers do not pass those on.
current_step: ContextVar[Step] = ContextVar("current_step")


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend within the current step. transformers' AttentionInterface calls this in each layer."""
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("its layers add a mask or bias of their own")
    step, scale = current_step.get(), options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(
        scale, step.windows[module.layer_idx], options.get("softcap"), options.get("s_aux")
    )
    step.num_layers_seen += 1
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        queries = _at_true_temperature(module, queries, step.positions.to(queries.device))
    if step.interventions and (point := f"{PATTERN}.{module.layer_idx}") in step.interventions.points:
        own_queries, own_keys = (part.float().cpu().numpy() for part in (queries, keys))
        sinks = None if params.sinks is None else params.sinks.detach().float().cpu().numpy()
        step.interventions.read_pattern(
            point, own_queries, own_keys, scale, params.window, params.softcap, sinks
        )
    return step.attention.attend(step.num_layers_seen - 1, queries, keys, values, params)[None], None


def _at_true_temperature(module: Any, queries: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales a query by its position, and takes its place in the row for that."""
    true, assumed = (
        ((at + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1
        for at in (positions, torch.arange(len(positions), device=positions.device))
    )
    scaled: Tensor = queries * (true / assumed)[:, None, None]
    return scaled.to(queries.dtype)
