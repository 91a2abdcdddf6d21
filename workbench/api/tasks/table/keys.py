"""These keys cover everything that a row's result depends on.

Stored checkpoints rely on them, so they must never change.
"""

import hashlib
import json

from workbench.api.deployment import Deployment
from workbench.engines.identity import identity
from workbench.types.checking import changed
from workbench.types.requests import Request

_MEDIA_OPTIONS = ("processor_kwargs", "max_frames")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def weights_of(deployment: Deployment) -> str:
    """Return a model object's fingerprint, or "" for other models, whose weights never change."""
    return deployment.live_model.fingerprint if deployment.live_model else ""


def model_key(deployment: Deployment) -> str:
    plan, info = deployment.plan, deployment.info
    assert info
    if remote := plan.remote:
        return digest(remote.address.url, remote.model, remote.dialect)
    files = [identity(part) for part in (plan.checkpoint, plan.adapter) if part]
    media_options = {name: value for name, value in changed(plan.options).items() if name in _MEDIA_OPTIONS}
    parts = (files, plan.engine, info.dtype, info.quantization, plan.options.engine_arg)
    return digest(*parts, media_options) if media_options else digest(*parts)


def options_key(request: Request, *, with_probabilities: bool) -> str:
    """Digest a job's options. `request` has an empty prompt, and the model's defaults filled in."""
    options = changed(request.sampling)
    if request.constraint:
        options[request.constraint.kind] = request.constraint.values
    if request.is_chat:
        options["messages"] = [message.content for message in request.messages]
        options["template"] = [json.loads(request.chat_template_kwargs), request.reasoning_effort]
    return digest(options, with_probabilities)
