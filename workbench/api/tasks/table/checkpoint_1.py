"""Find the rows that format version 1 of a checkpoint holds, and leave out those that may be wrong.

Its keys knew a model's files by their paths and times, and included the token limit.
"""

import hashlib
import json
import re
from functools import cached_property
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.tasks.answer_start import without_thinking
from workbench.api.tasks.scoring import answer_start, tokenize
from workbench.api.tasks.table.buffered_checkpoint import BufferedCheckpoint
from workbench.api.tasks.table.keys import digest
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.task import Task
from workbench.engines.external.control_tokens import may_spell_control_token
from workbench.engines.identity import changed_file
from workbench.types.checking import changed
from workbench.types.errors import InputError
from workbench.types.plan import Checkpoint
from workbench.types.requests import CompletionRequest, Message

_WEIGHTS = (".safetensors", ".bin", ".gguf")
_COUNTED = re.compile("config|token|vocab|merges|template|index|modules|tekken")
_MAX_LIMIT = 4096  # of those below the job's own that are tried
_NUM_TRIED = 4  # prompts for each limit


class Version1Rows:
    """Version1Rows looks up one job's rows under the keys of format version 1."""

    def __init__(self, checkpoint: BufferedCheckpoint, deployment: Deployment, task: Task) -> None:
        self._checkpoint, self._deployment, self._task = checkpoint, deployment, task
        self._prompts: dict[str, str] = {}  # each one's old key, by its present one

    def add(self, key: str, messages: list[Message], repeat: int | None) -> None:
        """Note a row's prompt, unless the model may have read it otherwise than it does now."""
        if len(messages) == 1 and self._was_read_alike(messages[0]):
            self._prompts[key] = digest(messages[0].content) + (f"#{repeat}" if repeat else "")

    def find(self, keys: list[str]) -> dict[str, RowResult]:
        """Return the stored results. One that ended under a lower token limit counts too."""
        prompts = {key: self._prompts[key] for key in keys if key in self._prompts}
        if not prompts or not self._answers_alike():
            return {}
        own_limit, live_model = self._task.max_tokens, self._deployment.live_model
        weights = live_model.weights_fingerprint if live_model else ""
        found: dict[str, RowResult] = {}
        for limit in (own_limit, *range(1, min(own_limit, _MAX_LIMIT + 1))):
            job = digest(self._model_key, self._options_key(limit))
            tried = islice(prompts.values(), _NUM_TRIED)
            if limit != own_limit and not any(self._checkpoint.get(digest(job, weights, p)) for p in tried):
                continue
            for key, prompt in prompts.items():
                result = self._checkpoint.get(digest(job, weights, prompt))
                if result and (limit == own_limit or result.finish_reason != "length"):
                    found.setdefault(key, result._replace(num_tokens=limit))
            if len(found) == len(prompts):
                break
        return found

    @cached_property
    def _model_key(self) -> str:
        return model_key(self._deployment)

    def _options_key(self, limit: int) -> str:
        request = self._task.request
        options = changed(replace(request.sampling, max_tokens=limit))
        if request.constraint:
            options[request.constraint.kind] = request.constraint.values
        if request.is_chat:
            options["messages"] = [message.content for message in request.messages]
            options["template"] = [json.loads(request.chat_template_kwargs), request.reasoning_effort]
            if request.prefill:  # no row of this version had one
                options["prefill"] = request.prefill
        return digest(options, self._task.options.probabilities)

    def _was_read_alike(self, message: Message) -> bool:
        deployment = self._deployment
        if any(item.kind == "video" or item.mime == "image/tiff" for item in message.media):
            return False  # frames were not spaced by time, and floats could turn black
        if deployment.has_steps and self._task.request.is_chat:
            return True
        context = deployment.info.context if deployment.info and deployment.plan.remote else None
        may_be_cut = context is not None and len(message.content.encode()) > context  # by Ollama
        return not may_be_cut and not may_spell_control_token(message.content)

    def _answers_alike(self) -> bool:
        """Return whether the job's model and options give the answers that they gave then."""
        deployment, task = self._deployment, self._task
        plan, sampling = deployment.plan, task.request.sampling
        assert deployment.info
        if deployment.info.adjustments or (task.is_sampled and sampling.seed is not None):
            return False  # with a seed, all rows had the same noise
        if task.request.steering:  # no row of this version had one
            return False
        if plan.is_quantized_by_kernels:  # it was by bitsandbytes
            return False
        if plan.remote:  # only asking again can show that the server has the same weights
            return not task.is_sampled
        if not plan.live_model and not plan.options.ray and any(map(changed_file, plan.checkpoints)):
            return False
        try:
            return not (self._stops_at_a_control_token() or self._lost_system() or self._scored_a_thought())
        except InputError:  # the engine cannot tokenize
            return True

    def _stops_at_a_control_token(self) -> bool:
        stops = [
            text for text in self._task.request.sampling.stop_strings if re.search(r"[<\[]\S+[>\]]", text)
        ]
        requests = [CompletionRequest(prompt=text.strip(), add_special_tokens=False) for text in stops]
        return any(len(token_ids) == 1 for token_ids in tokenize(self._deployment, list(requests)))

    def _lost_system(self) -> bool:
        """Return whether the template drops a system prompt that had no word to show that."""
        request = self._task.request
        if not request.is_chat or (system := request.messages[0]).role != "system":
            return False
        words = [word for word in system.content.split() if word.isalnum() and word.isascii()]
        if len(words) > 1 and self._deployment.has_steps:
            return False
        chats = ([system, Message("user", "Hi")], [Message("user", f"{system.content}\n\nHi")])
        apart, joined = tokenize(self._deployment, [replace(request, messages=chat) for chat in chats])
        return apart == joined

    def _scored_a_thought(self) -> bool:
        if not self._task.options.probabilities:
            return False
        request = self._task.request.with_prompt(Message("user", "Hi"))
        start = answer_start(self._deployment, without_thinking(request) if request.is_chat else request)
        return [start] != tokenize(self._deployment, [request])


def model_key(deployment: Deployment) -> str:
    plan, info = deployment.plan, deployment.info
    assert info
    if remote := plan.remote:
        return digest(remote.address.url, remote.model, remote.owner)
    if plan.live_model:
        files = [plan.live_model.settings_fingerprint]
    else:
        files = [
            part.path
            if plan.loads_on_ray_nodes and not Path(part.source).is_absolute()
            else _fingerprint(part)
            for part in plan.checkpoints
        ]
    media = {
        name: value
        for name, value in changed(plan.options).items()
        if name in ("processor_kwargs", "max_frames")
    }
    parts = (files, plan.engine, info.dtype, info.quantization, plan.options.engine_arg)
    return digest(*parts, media) if media else digest(*parts)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Hash the names, paths, sizes and times of the small files that counted, and then of the weights."""
    files = sorted(map(Path, checkpoint.files), key=lambda file: (file.suffix in _WEIGHTS, file.name))
    stamps = [
        (file.name, str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if (file.suffix not in (".json", ".txt") or _COUNTED.search(file.name))
        and (checkpoint.is_gguf or file.parent == Path(checkpoint.folder))
    ]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
