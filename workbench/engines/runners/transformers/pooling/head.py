"""Pool a text's hidden states into its embedding, as sentence-transformers defines it."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from workbench.types.errors import LaunchError
from workbench.types.plan import Pooling

_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.GELU, nn.ReLU, nn.Sigmoid, nn.SiLU)}


class Head:
    """A Head applies a model's pooling modes, dense layers, normalization and truncation."""

    def __init__(self, pooling: Pooling, folder: str, device: str) -> None:
        self._pooling = pooling
        self._dense = [_load_dense(Path(folder, name), device) for name in pooling.dense_folders]

    def __call__(self, states: Tensor, counted: Tensor) -> Tensor:
        """Return the embeddings.

        `counted` masks out the trailing padding, and a prompt that is not pooled.
        """
        states = states.float().masked_fill(~counted[..., None], 0)
        vectors = torch.cat([_pool(mode, states, counted) for mode in self._pooling.modes], dim=1)
        for layer in self._dense:
            vectors = layer(vectors)
        vectors = nn.functional.normalize(vectors) if self._pooling.is_normalized else vectors
        return vectors[:, : self._pooling.dimensions]


def _pool(mode: str, states: Tensor, counted: Tensor) -> Tensor:
    ranks = torch.arange(1, counted.shape[1] + 1, device=counted.device) * counted
    if mode in ("cls", "lasttoken"):
        at = (counted.int() if mode == "cls" else ranks).argmax(1)
        return states[torch.arange(len(states), device=states.device), at]
    if mode == "max":
        return states.masked_fill(~counted[..., None], -torch.inf).amax(1)
    weights = (ranks if mode == "weightedmean" else counted).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (weights[:, None] @ states)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _load_dense(folder: Path, device: str) -> Callable[[Tensor], Tensor]:
    config = json.loads((folder / "config.json").read_bytes())
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        what = "a residual" if name in _ACTIVATIONS else f"the activation {name}"
        raise LaunchError(
            f"Its layer {folder.name} has {what}, which Workbench does not run.",
            "Use sentence-transformers for it.",
        )
    file = folder / "model.safetensors"
    stored = (
        load_file(file)
        if file.exists()
        else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    )
    weights = {key: tensor.to(device, torch.float32) for key, tensor in stored.items()}
    activation = _ACTIVATIONS[name]()
    return lambda rows: activation(
        nn.functional.linear(rows, weights["linear.weight"], weights.get("linear.bias"))
    )
