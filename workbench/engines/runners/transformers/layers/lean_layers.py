"""The decoder layers of the Llama family in fewer operator calls than the library's, for the packed row only.

On a CPU, a decode step spends about as long on those calls as on reading the weights. So the buffers of a
step, and all views of them, are made once and serve every layer.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.engines.runners.transformers.attention.forward_batch import current_batch
from workbench.engines.runners.transformers.attention.sdpa import AttentionParams
from workbench.engines.runners.transformers.layers.packed_linear import as_function
from workbench.types.plan import LEAN_FAMILIES

_LAYERS = {f"{family}DecoderLayer" for family in LEAN_FAMILIES}


def make_lean(model: Any) -> bool:
    """Replace the model's layers, if they are of a known kind. Returns whether they were."""
    layers = getattr(model.get_decoder(), "layers", [])
    if not len(layers) or not all(_is_known(layer) for layer in layers):
        return False
    model.get_decoder().layers = nn.ModuleList([LeanLayers(layers)])
    return True


def _is_known(layer: Any) -> bool:
    return (
        type(layer).__name__ in _LAYERS
        and layer.mlp.config.hidden_act == "silu"
        and layer.mlp.config.rope_parameters["rope_type"] != "longrope"
        and all(type(part) is nn.Linear for name, part in layer.named_modules() if name.endswith("_proj"))
    )


class _Calls(NamedTuple):
    """A layer's parts, out of reach of `nn.Module`'s slow attribute lookups and hooks."""

    attention_norm: Tensor
    qkv: Callable[[Tensor], Tensor]
    head_norm: Tensor | None
    out: Callable[[Tensor], Tensor]
    mlp_norm: Tensor
    gate_up: Callable[[Tensor], Tensor]
    down: Callable[[Tensor], Tensor]


class _Fused(nn.Module):
    """One product gives all queries, keys and values.

    The two halves of a query or key are interleaved, which leaves their product as it was and makes RoPE
    one complex multiplication.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
        pairs = torch.arange(size).view(2, -1).T.flatten()

        def join(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            rotated = (part.unflatten(0, (-1, size))[:, pairs].flatten(0, 1) for part in (query, key))
            return torch.cat((*rotated, value))

        self.attention_norm = layer.input_layernorm.weight
        self.qkv = _fuse(join, attention.q_proj, attention.k_proj, attention.v_proj)
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * attention.config.num_attention_heads
            weights += [attention.k_norm.weight] * attention.config.num_key_value_heads
            self.head_norm = torch.stack(weights)[:, pairs]
        self.out = attention.o_proj
        self.mlp_norm = layer.post_attention_layernorm.weight
        self.gate_up = _fuse(lambda *parts: torch.cat(parts), mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj

    def calls(self) -> _Calls:
        qkv, out, gate_up, down = map(as_function, (self.qkv, self.out, self.gate_up, self.down))
        return _Calls(self.attention_norm.data, qkv, self.head_norm, out, self.mlp_norm.data, gate_up, down)


class LeanLayers(nn.Module):
    """All of a model's layers, which the library takes for one."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        attention = layers[0].self_attn
        self._num_queries = attention.config.num_attention_heads
        self._num_keys, self._size = attention.config.num_key_value_heads, attention.head_dim
        self._params = AttentionParams(attention.scaling)
        self._epsilon = layers[0].input_layernorm.variance_epsilon
        for index in range(len(layers)):  # one by one, so that the unfused weights are freed as it goes
            layers[index] = _Fused(layers[index])
        self.layers = layers

    @cached_property
    def _calls(self) -> list[_Calls]:
        return [layer.calls() for layer in self.layers]

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        batch, params, last = current_batch.get(), self._params, len(self._calls) - 1
        cos, sin = (table[0, :, None, : self._size // 2] for table in position_embeddings)
        rotations = torch.complex(cos, sin)
        rows, num_rotated = hidden_states[0], self._num_queries + self._num_keys
        heads = rows.new_empty((len(rows), num_rotated + self._num_keys, self._size))
        flat_heads, rotated = heads.flatten(1), heads[:, :num_rotated]
        pairs = torch.view_as_complex(rotated.unflatten(2, (-1, 2)))
        queries = heads[:, : self._num_queries].unflatten(1, (self._num_keys, -1))
        keys, values = heads[:, self._num_queries :].transpose(0, 1).chunk(2)
        norm, head_norm = _Norm(rows, self._epsilon), _Norm(rotated, self._epsilon)
        with torch._C.DisableTorchFunction():  # see PackedLinear
            for index, layer in enumerate(self._calls):
                flat_heads.copy_(layer.qkv(norm(layer.attention_norm)))
                if layer.head_norm is not None:
                    rotated.copy_(head_norm(layer.head_norm))
                pairs.mul_(rotations)
                mixed = batch.attend(index, queries, keys, values, params).flatten(1)
                if index == last and len(batch.wanted) < len(rows):  # of the others, only the KV is needed
                    wanted = torch.tensor(batch.wanted or [0])
                    rows, mixed = rows[wanted], mixed[wanted]
                    _finish(layer, rows, mixed, _Norm(rows, self._epsilon))
                    hidden_states[0, wanted] = rows
                else:
                    _finish(layer, rows, mixed, norm)
        return hidden_states


class _Norm:
    """RMSNorm of whatever `rows` holds at the time, in fewer passes than torch's own takes on a CPU."""

    def __init__(self, rows: Tensor, epsilon: float) -> None:
        self._rows, self._output = rows, rows.new_empty(rows.shape)
        self._scales = rows.new_empty((*rows.shape[:-1], 1))
        self._epsilon, self._mean = rows.new_tensor(epsilon), 1 / rows.shape[-1]

    def __call__(self, weight: Tensor) -> Tensor:
        scales = torch.linalg.vector_norm(self._rows, dim=-1, keepdim=True, out=self._scales)
        torch.addcmul(self._epsilon, scales, scales, value=self._mean, out=scales).rsqrt_()
        return torch.mul(self._rows, scales, out=self._output).mul_(weight)


def _finish(layer: _Calls, rows: Tensor, mixed: Tensor, norm: _Norm) -> None:
    rows.add_(layer.out(mixed))
    gate, up = layer.gate_up(norm(layer.mlp_norm)).chunk(2, 1)
    rows.add_(layer.down(nn.functional.silu(gate).mul_(up)))


def _fuse(join: Any, *parts: nn.Linear) -> nn.Linear:
    fused = nn.Linear(1, 1, bias=False, device="meta")
    fused.weight = nn.Parameter(join(*(part.weight for part in parts)), requires_grad=False)
    if parts[0].bias is not None:
        fused.bias = nn.Parameter(join(*(part.bias for part in parts)), requires_grad=False)
    return fused
