"""A decoder layer of the Llama family in fewer operator calls than the library's, for the packed row only.

On a CPU, a decode step spends about as long on those calls as on reading the weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from workbench.engines.runners.transformers.attention import Scores, current_step

_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def make_lean(model: Any) -> bool:
    """Replace the model's layers, if they are of a known kind. Returns whether they were."""
    layers = getattr(model.base_model, "layers", [])
    if not len(layers) or not all(_is_known(layer) for layer in layers):
        return False
    for index in range(len(layers)):
        layers[index] = LeanLayer(layers[index])
    model.base_model.rotary_emb.register_forward_hook(_as_rotations)
    return True


def _is_known(layer: Any) -> bool:
    return (
        type(layer).__name__ in _LAYERS
        and layer.mlp.config.hidden_act == "silu"
        and layer.mlp.config.rope_parameters["rope_type"] != "longrope"
        and type(layer.mlp.up_proj) is nn.Linear
    )


def _as_rotations(_module: Any, _args: Any, tables: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = (table[0, :, None, None].chunk(2, dim=-1)[0] for table in tables)
    return torch.complex(cos, sin)


class LeanLayer(nn.Module):
    """One product gives, for each KV head, its queries, its key and its value, side by side.

    The two halves of a query or key are interleaved, which leaves their product as it was and makes RoPE
    one complex multiplication.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        size, num_queries = attention.head_dim, attention.num_key_value_groups
        self._shape = (-1, attention.config.num_key_value_heads, num_queries + 2, size)
        self._index, self._scores = attention.layer_idx, Scores(attention.scaling)
        self._epsilon = torch.tensor(layer.input_layernorm.variance_epsilon, dtype=torch.float32)
        pairs = torch.arange(size).view(2, -1).T.flatten()

        def by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            query, key, value = (t.unflatten(0, (self._shape[1], -1, size)) for t in (query, key, value))
            return torch.cat((query[:, :, pairs], key[:, :, pairs], value), dim=1).flatten(0, 2)

        self.attention_norm = layer.input_layernorm.weight
        self.qkv = _fuse(by_head, attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * num_queries + [attention.k_norm.weight]
            self._head_norm = torch.stack(weights)[:, pairs]
        self.out = attention.o_proj
        self.mlp_norm = layer.post_attention_layernorm.weight
        self.gate_up = _fuse(lambda *parts: torch.cat(parts), mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj

    def forward(self, hidden_states: Tensor, *, position_embeddings: Tensor, **_: object) -> Tensor:
        rows = hidden_states[0]
        heads = self.qkv(self._norm(rows, self.attention_norm)).view(self._shape)
        rotated = heads[:, :, :-1]
        if self._head_norm is not None:
            rotated.copy_(self._norm(rotated, self._head_norm))
        torch.view_as_complex(rotated.unflatten(-1, (-1, 2))).mul_(position_embeddings)
        mixed = current_step.get().attend(
            self._index, heads[:, :, :-2], heads[:, :, -2:].flatten(2), self._scores
        )
        rows = self.out(mixed.flatten(1)).add_(rows)
        gate, up = self.gate_up(self._norm(rows, self.mlp_norm)).chunk(2, dim=-1)
        output: Tensor = self.down(silu(gate).mul_(up)).add_(rows)
        return output[None]

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        """RMSNorm in fewer passes over the rows than torch's own takes on a CPU."""
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scales = torch.addcmul(self._epsilon, lengths, lengths, value=1 / rows.shape[-1]).rsqrt_()
        return (rows * scales).mul_(weight)


def _fuse(join: Any, *parts: nn.Linear) -> nn.Linear:
    fused = nn.Linear(1, 1, bias=False, device="meta")
    fused.weight = nn.Parameter(join(*(part.weight for part in parts)), requires_grad=False)
    if parts[0].bias is not None:
        fused.bias = nn.Parameter(join(*(part.bias for part in parts)), requires_grad=False)
    return fused
