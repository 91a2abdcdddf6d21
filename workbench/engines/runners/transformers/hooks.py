"""Apply a pass's interventions to a library's modules, through hooks that last for that pass alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.engines.runners.fused.adapter import PackedAdapter
from workbench.engines.runners.interventions import Interventions, Rows
from workbench.engines.runners.lora import Lora, check_shape, unfit
from workbench.engines.runners.transformers.layers.fused_layer import FusedLayer
from workbench.engines.runners.transformers.recurrent.mixers import find_mixers
from workbench.types.errors import InputError
from workbench.types.internals import LENS, PATTERN, Internals, split_point

# The families' names for these modules.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_RECURRENT = ("linear_attn", "mamba", "mixer", "conv", "temporal_block")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "ffn", "mlp_block")
_FINAL_NORM = (
    "norm",
    "ln_f",
    "final_layernorm",
    "final_layer_norm",
    "norm_f",
    "final_norm",
    "embedding_norm",
)

Key = tuple[int, str]


class TorchAdapter:
    """A TorchAdapter holds a LoRA's matrices in float32. Each moves to its layer's device when first used."""

    def __init__(self, lora: Lora) -> None:
        self.matrices = {
            key: (torch.from_numpy(down), torch.from_numpy(up)) for key, (down, up) in lora.items()
        }

    def change_of(self, key: Key, inputs: Tensor) -> Tensor:
        down, up = self.matrices[key]
        if down.device != inputs.device:
            down, up = self.matrices[key] = down.to(inputs.device), up.to(inputs.device)
        return inputs.float() @ down.T @ up.T


class Hooks:
    """Hooks knows a model's layers. Fused ones need no hook: they read the interventions themselves."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        decoder, count = model.get_decoder(), getattr(self._config, "num_hidden_layers", None)
        stacks = (
            own for own in decoder.modules() if any(_is_stack(child, count) for child in own.children())
        )
        stack = next(stacks, nn.Module())
        lists: list[Any] = [own for own in stack.children() if _is_stack(own, count)]
        self._layers: list[Any] = list(lists[0]) if lists else []
        self._final_norm = next(iter(_children(stack, _FINAL_NORM)), None)
        self._fused = (
            self._layers[0].shared if self._layers and isinstance(self._layers[0], FusedLayer) else None
        )

    def internals(self, *, is_paged: bool) -> Internals | None:
        if self._fused or not self._layers:
            return self._fused.internals if self._fused else None
        kinds = ["resid_pre", "attn_out", "mlp_out", "resid_post", *([LENS] if self._final_norm else [])]
        points = {
            f"{kind}.{at}"
            for kind in kinds
            for at in range(len(self._layers))
            if self._module(kind, at) is not None
        }
        for at, layer in enumerate(self._layers if is_paged else ()):
            mixing = self._module("attn_out", at)
            if _children(layer, _ATTENTION) or "Attention" in type(mixing).__name__:
                points.add(f"{PATTERN}.{at}")
        num_heads = getattr(self._config, "num_attention_heads", 0)
        return Internals(
            num_layers=len(self._layers),
            hidden_size=self._config.hidden_size,
            num_heads=num_heads if isinstance(num_heads, int) else 0,
            points=frozenset(points),
        )

    def prepare(self, lora: Lora) -> object:
        """Check that a LoRA fits the model, and return it as a sequence is to carry it."""
        if self._fused:
            return PackedAdapter(lora, self._fused)
        apart = {part for mixer in find_mixers(self._model) for part in mixer.modules()}
        for (layer, name), matrices in lora.items():
            module = (
                dict(self._layers[layer].named_modules()).get(name) if layer < len(self._layers) else None
            )
            if module is None:
                raise unfit(f"It changes {name} of layer {layer}, which this model lacks.")
            if hasattr(module, "lora_A"):
                raise InputError(
                    "The model has a LoRA of its own.", "Launch its base.", option="with_adapter"
                )
            sizes = [
                getattr(module, own, getattr(module, other, 0))
                for own, other in (("in_features", "nx"), ("out_features", "nf"))
            ]
            if module in apart or "experts." in name or not all(sizes):
                raise unfit(f"It changes {name}, which does not get all tokens of a step at once.")
            check_shape((layer, name), matrices, *sizes)
        return TorchAdapter(lora)

    @contextmanager
    def applying(self, step: Interventions) -> Iterator[None]:
        num_calls = Counter[Key]()
        adapted = set() if self._fused else {key for adapter in step.adapters for key in adapter.matrices}
        rows = {adapter: torch.tensor(own) for adapter, own in step.adapters.items()}
        with ExitStack() as hooks:
            for key in adapted:
                hook = partial(_adapt, key, rows, step.num_rows, num_calls)
                hooks.enter_context(self._layers[key[0]].get_submodule(key[1]).register_forward_hook(hook))
            for point in () if self._fused else step.points:
                kind, layer = split_point(point)
                if kind == "resid_pre":
                    before = partial(self._on_input, step, point)
                    hooks.enter_context(
                        self._layers[layer].register_forward_pre_hook(before, with_kwargs=True)
                    )
                elif kind != PATTERN and (module := self._module(kind, layer)) is not None:
                    hooks.enter_context(module.register_forward_hook(partial(self._on_output, step, point)))
            yield
        if unused := [key for key in adapted if num_calls[key] != 1]:
            raise unfit(f"It changes {unused[0][1]}, which this model does not call once for all tokens.")
        step.finish(self._unembed)

    def _module(self, kind: str, index: int) -> nn.Module | None:
        """Return the module whose output is a point, if there is just one."""
        layer = self._layers[index]
        found = {
            "attn_out": _children(layer, _ATTENTION) or _children(layer, _RECURRENT),
            "mlp_out": _children(layer, _MLP),
        }.get(kind, [layer])
        return found[0] if len(found) == 1 else None

    def _on_input(
        self,
        step: Interventions,
        point: str,
        _module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if args:
            return (self._visit(step, point, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._visit(step, point, kwargs["hidden_states"])}

    def _on_output(
        self, step: Interventions, point: str, _module: nn.Module, _args: object, output: Any
    ) -> Any:
        if isinstance(output, Tensor):
            return self._visit(step, point, output)
        return (self._visit(step, point, output[0]), *output[1:])

    def _visit(self, step: Interventions, point: str, states: Tensor) -> Tensor:
        shape = step.num_rows, self._config.hidden_size
        if states.numel() != shape[0] * shape[1]:
            raise InputError(f"At {point}, this model does not have one hidden state for each token.")
        rows = states.reshape(shape)
        if point in step.additions:
            step.add_to(point, added := np.zeros(shape, np.float32))
            rows = rows + torch.from_numpy(added).to(rows)
        step.read(point, lambda own: rows[own].float().cpu().numpy())
        return rows.reshape(states.shape)

    def _unembed(self, rows: Rows) -> Rows:
        assert self._final_norm
        device = next(self._final_norm.parameters(), self._model).device
        states = self._final_norm(torch.from_numpy(rows).to(device, self._model.dtype))
        logits: Tensor = self._model.get_output_embeddings()(states).float()
        logits *= (getattr(self._config, "logit_scale", 1) or 1) / (
            getattr(self._config, "logits_scaling", 1) or 1
        )
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits.cpu().numpy()


def _is_stack(module: nn.Module, num_layers: int | None) -> bool:
    return isinstance(module, nn.ModuleList) and len(module) == num_layers


def _children(module: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [child for name in names if isinstance(child := getattr(module, name, None), nn.Module)]


def _adapt(
    key: Key,
    rows: dict[TorchAdapter, Tensor],
    num_rows: int,
    num_calls: Counter[Key],
    _module: nn.Module,
    args: tuple[Tensor, ...],
    output: Tensor,
) -> Tensor:
    inputs, outputs = args[0].flatten(0, -2), output.flatten(0, -2)
    if len(inputs) != num_rows:
        return output
    num_calls[key] += 1
    for adapter, own in rows.items():
        if key in adapter.matrices:
            own = rows[adapter] = own.to(inputs.device)
            outputs.index_add_(0, own, adapter.change_of(key, inputs[own]).to(outputs.dtype))
    return outputs.reshape(output.shape)
