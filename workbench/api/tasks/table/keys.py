"""These keys cover everything that a row's result depends on.

Stored checkpoints rely on them, so they must never change. A field counts unless it is exempted here by name,
and one that has its default is left out, so that a new field changes no key.
"""

import hashlib
import json
from functools import cache
from typing import Any

import msgspec

from workbench.api.deployment import Deployment
from workbench.engines.identity import identity
from workbench.types.options import LaunchOptions, Sampling
from workbench.types.requests import ChatRequest, CompletionRequest, Message, Request

_OF_ANY_REQUEST = {
    "id",
    "origin",
    "priority",
    "submitted",
    "reuse_prefix",
    "cache_salt",
}  # they only schedule it
EXEMPT: dict[type, set[str]] = {
    ChatRequest: _OF_ANY_REQUEST,
    CompletionRequest: _OF_ANY_REQUEST,
    Sampling: {"max_tokens"},  # the store compares it with the length of each answer
    Message: {"media"},  # the content has each one's hash
    LaunchOptions: {
        *("revision", "hub", "adapter", "adapter_revision"),  # the files are known by their content
        *("engine", "dtype", "quantize"),  # the engine reports what it really runs
        *("name", "force", "keep", "idle", "record", "in_kernel", "python"),
        *("device", "gpu_layers", "threads"),
        *("tensor_parallel", "pipeline_parallel", "hosts", "replicas", "ray"),
        *("memory", "kv_tokens", "max_batch", "max_step_tokens", "prefix_cache", "speculate", "draft"),
        "context",  # a row that it cuts is not stored
        "truncate",  # a model that generates refuses it
    },
}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def model_key(deployment: Deployment) -> str:
    """Digest what a model is and how it runs. This may read all of a local model's files."""
    plan, info = deployment.plan, deployment.info
    assert info
    if remote := plan.remote:
        return digest(remote.address.url, remote.model, remote.owner)
    files = [identity(part) for part in plan.checkpoints[1 if plan.live_model else 0 :]]
    # bitsandbytes rounds to other weights.
    quantization = (
        f"{info.quantization} by the kernels" if plan.is_quantized_by_kernels else info.quantization
    )
    return digest(files, plan.engine, info.dtype, quantization, _keyed(plan.options))


def options_key(request: Request, *, with_probabilities: bool) -> str:
    """Digest a job's options. `request` has an empty prompt, and the model's defaults filled in."""
    fields = _keyed(request)
    if request.is_chat:  # the order of the variables has no effect
        fields["chat_template_kwargs"] = json.loads(request.chat_template_kwargs)
    return digest(fields, with_probabilities)


def request_key(request: Request) -> str:
    return digest(_keyed(request), request.sampling.max_tokens)


def prompt_key(messages: list[Message]) -> str:
    return digest(_keyed(messages))


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


def _keyed(value: Any) -> Any:
    """Return a record as JSON, without its exempt fields and those that have their default."""
    if isinstance(value, msgspec.Struct):
        exempt = EXEMPT.get(type(value), ())
        fields = {
            name: _keyed(item)
            for name, default in _defaults(type(value)).items()
            if name not in exempt and (item := getattr(value, name)) != default
        }
        return {name: item for name, item in fields.items() if item != {}}
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return list(map(_keyed, value)) if isinstance(value, list | tuple) else value
