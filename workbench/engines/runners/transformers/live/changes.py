"""Detect whether a live model's modules still compute what they did."""

import hashlib
import threading
from collections.abc import Iterable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.engines.runners.transformers.live.user_code import unwrapped

_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # of PEFT's layers
_IRRELEVANT = {
    *("name_or_path", "transformers_version", "architectures", "model_tags", "warnings_issued"),
    *("training", "gradient_checkpointing", "neftune_noise_alpha", "loss_type", "use_cache", "pad_token_id"),
    *("peft_config", "kwargs", "all_tied_weights_keys", "hf_device_map", "_version"),
    *("max_seq_len_cached", "rope_deltas"),  # they follow the latest input
}
_WORDS = 256  # summed into one number
_OPTIMIZER_WAIT_S = 10  # a step that raises never reports its end


class Stamp:
    """A Stamp is a cheap marker of a model's modules, their hooks and their tensors' versions.

    It misses attributes, and the writes that torch does not count: through `.data`, or by a fused optimizer.
    """

    def __init__(self, model: nn.Module) -> None:
        hooks = nn.modules.module
        self.parts: list[object] = [*hooks._global_forward_pre_hooks, *hooks._global_forward_hooks]
        self.tensors: list[Tensor] = []
        for module in all_modules(model):
            state = vars(module)
            self.parts += (id(module), id(state.get("forward") or type(module).forward), switches(module))
            if state["_forward_pre_hooks"] or state["_forward_hooks"]:
                self.parts += (*state["_forward_pre_hooks"], *state["_forward_hooks"])
            if state["_parameters"] or state["_buffers"]:
                self.tensors += _weights(module)
        self.parts += map(Tensor.data_ptr, self.tensors)
        self._versions = self._read_versions()
        self.parts += self._versions

    @property
    def is_outdated(self) -> bool:
        """Return whether a tensor has been written to since the stamp was taken."""
        return self._read_versions() != self._versions

    def _read_versions(self) -> list[int]:
        return [tensor.is_inference() or tensor._version for tensor in self.tensors]


class OptimizerWatch:
    """An OptimizerWatch counts the starts and ends of optimizer steps on the watched tensors."""

    def __init__(self) -> None:
        self.count = 0
        self._ids: set[int] = set()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._handles = [
            register_optimizer_step_pre_hook(self._on_start),
            register_optimizer_step_post_hook(self._on_end),
        ]

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self._ids = set(map(id, tensors))

    def wait(self) -> None:
        """Wait for an optimizer step that is under way."""
        if not self._is_idle.wait(_OPTIMIZER_WAIT_S):
            self._is_idle.set()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _on_start(self, optimizer: Any, *_: object) -> None:
        if self._concerns(optimizer):
            self._is_idle.clear()
            self.count += 1

    def _on_end(self, optimizer: Any, *_: object) -> None:
        if self._concerns(optimizer):
            self.count += 1
            self._is_idle.set()

    def _concerns(self, optimizer: Any) -> bool:
        return any(id(tensor) in self._ids for group in optimizer.param_groups for tensor in group["params"])


def weights_fingerprint(model: Any) -> str:
    """Hash the weights' values, the modules' classes and PEFT's switches.

    Stored checkpoints are keyed by it, so it must never change.
    """
    digest = hashlib.sha256(repr([(type(m).__qualname__, switches(m)) for m in model.modules()]).encode())
    tensors = {id(tensor): tensor for module in model.modules() for tensor in _weights(module)}
    with torch.inference_mode():
        sums = [_sums(tensor) for tensor in tensors.values() if not tensor.is_meta]
        for device in dict.fromkeys(part.device for part in sums):
            digest.update(torch.cat([part for part in sums if part.device == device]).cpu().numpy().data)
    return digest.hexdigest()


def modules_fingerprint(model: Any) -> str:
    """Hash all but the weights: the modules' order, attributes, configs and unsaved buffers."""
    digest, configs = hashlib.sha256(), {}
    for name, module in model.named_modules(remove_duplicate=False):
        state = {key: value for key, value in vars(module).items() if _is_setting(key, value)}
        state |= {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        if any(kind in str(state.get("rope_type")) for kind in ("dynamic", "longrope")):
            state = {key: value for key, value in state.items() if "inv_freq" not in key or "original" in key}
        if isinstance(config := state.get("config"), transformers.PreTrainedConfig):
            configs[id(config)] = state.pop("config")
        # A trainer's wrapper takes the name of the method that it wraps, and so changes nothing here.
        state["forward"] = state.get("forward") or type(module).forward
        shapes = [(key, p.shape, p.dtype) for key, p in module._parameters.items() if p is not None]
        digest.update(repr((name, type(module).__qualname__, plain(state), shapes)).encode())
    digest.update(repr(list(map(plain, configs.values()))).encode())
    return digest.hexdigest()


def plain(value: Any) -> object:
    """Return a value as data whose repr is the same in any process. An unknown object gives its class."""
    if value is None or isinstance(value, str | bytes | int | float | range | Enum | torch.dtype):
        return value
    if isinstance(value, transformers.PreTrainedConfig):
        return plain({key: part for key, part in vars(value).items() if _is_setting(key, part)})
    if isinstance(value, dict):
        return sorted((str(key), repr(plain(part))) for key, part in value.items())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(plain(part)) for part in value)
    if isinstance(value, Tensor) and not value.is_meta and value.layout == torch.strided:
        return value.shape, hashlib.sha256(_sums(value).cpu().numpy().data).hexdigest()
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, partial) and not hasattr(value, "__wrapped__"):
        return plain((value.func, value.args, value.keywords))
    if callable(value):
        value = unwrapped(getattr(value, "__func__", value))
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def _is_setting(name: str, value: object) -> bool:
    """Return whether an attribute may affect the output. Libraries keep their books in private ones."""
    if name.startswith("_"):
        return name in _SWITCHES or (type(value) in (int, float) and name not in _IRRELEVANT)
    return name not in _IRRELEVANT


def _weights(module: nn.Module) -> list[Tensor]:
    """Return a module's own parameters and saved buffers."""
    saved = (b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set)
    return [tensor for tensor in (*module._parameters.values(), *saved) if tensor is not None]


def all_modules(model: nn.Module) -> list[nn.Module]:
    """List the modules for each step's check. `modules()` takes several times as long, as it names each."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def switches(module: nn.Module) -> str:
    if (state := vars(module)).keys().isdisjoint(_SWITCHES):
        return ""
    values = [state[name] for name in _SWITCHES if name in state]
    return repr((values, []))  # in the form that stored checkpoints have hashed


def _sums(tensor: Tensor) -> Tensor:
    """Sum a tensor's bits as integers, which rounds no change away and is as fast as memory can be read."""
    data = tensor.data.reshape(-1).contiguous().view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _WORDS)
    words = data[:whole].view(torch.int64).view(-1, _WORDS)
    return torch.cat([words.sum(1), data[whole:].long()])
