"""Read a library's decoder layers as fused ones, and put those in their place, for the packed row only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.engines.runners.fused.layers import FusedLayers, LayerSettings, PackedLayer
from workbench.engines.runners.kernels.cpu import jobs
from workbench.engines.runners.kernels.cpu.linear import LinearMethod
from workbench.engines.runners.transformers.attention.backend import current_step
from workbench.engines.runners.transformers.attention.kernel import KernelBackend
from workbench.engines.runners.transformers.layer_kinds import attention_windows
from workbench.engines.runners.transformers.layers.kernel_linear import PackedModule, as_stored

_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3")}
_ACTIVATIONS = {"silu": jobs.SILU, "gelu_pytorch_tanh": jobs.GELU_TANH}


def has_known_layers(model: Any) -> bool:
    layers = getattr(model.get_decoder(), "layers", [])
    return bool(len(layers)) and all(
        type(layer).__name__ in _LAYERS and type(layer).__module__.startswith("transformers.models.")
        for layer in layers
    )


def read_settings(model: Any) -> list[LayerSettings]:
    """Return the settings of known layers. Raise ValueError for anything that a fused layer would not do."""
    decoder = model.get_decoder()
    config, found = decoder.config, []
    is_gemma = type(decoder.layers[0]).__name__.startswith("Gemma3")
    activation = config.hidden_activation if is_gemma else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its activation is {activation}")
    for name in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, name, None):
            raise ValueError(f"it sets {name}")
    for index, (layer, window) in enumerate(zip(decoder.layers, attention_windows(config), strict=True)):
        settings = LayerSettings(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_size=layer.self_attn.head_dim,
            scale=float(layer.self_attn.scaling),
            epsilon=float(config.rms_norm_eps),
            activation=_ACTIVATIONS[activation],
            window=window.size if window else 0,
            kind=config.layer_types[index] if is_gemma else "",
            is_gemma=is_gemma,
        )
        if other := min(dict(layer.named_parameters()).keys() - settings.tensor_names, default=None):
            has_adapter = ".base_layer." in other or "lora_" in other
            raise ValueError("its adapter is not merged" if has_adapter else f"its layers have {other}")
        if settings.head_size > jobs.MAX_HEAD_SIZE:
            raise ValueError("its heads are too large")
        found.append(settings)
    return found


def fuse_layers(
    model: Any, settings: list[LayerSettings], method: LinearMethod, on_progress: Callable[[int, int], None]
) -> None:
    """Replace the model's layers, one at a time, so that their old weights are freed as it goes."""
    layers = model.get_decoder().layers
    for index, own in enumerate(settings):
        tensors = {name: as_stored(tensor) for name, tensor in layers[index].named_parameters()}
        layers[index] = FusedLayer(index, PackedLayer(own, tensors, method))
        on_progress(index + 1, len(settings))
    shared = FusedLayers(method.pool, [layer.packed for layer in layers])
    for layer in layers:
        layer.shared = shared


class FusedLayer(PackedModule):
    """A FusedLayer takes the library's rotations. Its result is valid until the next layer runs."""

    shared: FusedLayers

    def __init__(self, index: int, packed: PackedLayer) -> None:
        super().__init__()
        self.packed, self.matrices, self._index = packed, packed.matrices, index

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        step, settings = current_step.get(), self.packed.settings
        if (
            not isinstance(step.attention, KernelBackend)
            or position_embeddings[0].shape[-1] != settings.head_size
        ):
            raise ValueError("its attention does not suit the fused layers")
        step.num_layers_seen += 1
        count, half = step.attention.batch.num_tokens, settings.head_size // 2
        buffers = self.shared.begin(step.attention.pages, count)
        residual, rotations = buffers.residual[:count], buffers.rotations[settings.kind][:count]
        residual[:] = hidden_states.numpy()[0]
        rotations[:, :half], rotations[:, half:] = (
            table.numpy()[0, :, :half] for table in position_embeddings
        )
        if step.interventions:
            self.shared.run_with(range(self._index, self._index + 1), step.interventions)
        elif self._index < len(self.shared.layers) - 1:
            self.shared.run(range(self._index, self._index + 1))
        else:
            residual[step.attention.batch.wanted] = self.shared.run_last(step.attention.batch.wanted).copy()
        return torch.from_numpy(residual[None])
