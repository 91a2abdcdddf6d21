"""Detect whether a live model still computes what it did."""

import hashlib
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # of PEFT's layers
_LIBRARIES = ("transformers", "peft", "accelerate")  # their hooks do not change an answer
_PROCESS = uuid4().hex
_WORDS = 256  # summed into one number


def stamp(model: nn.Module) -> list[object]:
    """Return a cheap marker of the modules and their tensors' versions.

    It misses writes through `.data`, which torch does not count.
    """
    parts: list[object] = []
    for module in model.modules():
        parts += (id(module), _settings(module))
        for tensor in _weights(module):
            parts += (tensor.data_ptr(), tensor.is_inference() or tensor._version)
    return parts


def fingerprint(model: Any) -> str:
    """Hash the weights' values and the modules' settings.

    The same model gives the same in another process.
    """
    digest = hashlib.sha256(repr([(type(m).__qualname__, _settings(m)) for m in model.modules()]).encode())
    tensors = {id(tensor): tensor for module in model.modules() for tensor in _weights(module)}
    with torch.inference_mode():
        sums = [_sums(tensor) for tensor in tensors.values() if not tensor.is_meta]
        for device in dict.fromkeys(part.device for part in sums):
            digest.update(torch.cat([part for part in sums if part.device == device]).cpu().numpy().data)
    return digest.hexdigest()


def _weights(module: nn.Module) -> list[Tensor]:
    """Return a module's own parameters and saved buffers.

    A buffer that is not saved follows from the config, or from the latest input.
    """
    saved = (b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set)
    return [tensor for tensor in (*module._parameters.values(), *saved) if tensor is not None]


def _settings(module: nn.Module) -> str:
    """Describe what else affects a module's output: PEFT's switches, hooks and a patched `forward`."""
    state = vars(module)
    switches = [state[name] for name in _SWITCHES if name in state]
    # What a hook or a patch does is unknown, so it never matches one in another process.
    hooks = [
        (_PROCESS, number)
        for number, hook in (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
        if not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES)
    ]
    patch = state.get("forward")
    if patch and "_original_forward" not in state and "_old_forward" not in state:  # accelerate leaves those
        hooks.append((_PROCESS, id(patch)))
    return repr((switches, hooks)) if switches or hooks else ""


def _sums(tensor: Tensor) -> Tensor:
    """Sum a tensor's bits as integers, which rounds no change away and is as fast as memory can be read."""
    data = tensor.data.reshape(-1).contiguous().view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _WORDS)
    words = data[:whole].view(torch.int64).view(-1, _WORDS)
    return torch.cat([words.sum(1), data[whole:].long()])
