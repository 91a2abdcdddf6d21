"""This processor turns a chat or a completion request into a sequence, or refuses it."""

import dataclasses
import secrets
from hashlib import sha256

from msgspec.structs import replace

from workbench.engines.base import check_prompt_size, too_long
from workbench.engines.batching.generation.adapters import LoadedAdapters
from workbench.engines.batching.generation.reasoning_budget import ReasoningBudget
from workbench.engines.batching.generation.request_state import GenerationState
from workbench.engines.batching.input_processor import InputProcessor, OnReady
from workbench.engines.batching.multimodal import MultiModalInputs
from workbench.engines.batching.request_state import Submission
from workbench.engines.batching.runner import Runner
from workbench.engines.batching.sequence import CaptureState, Sequence
from workbench.engines.internals import check_capture_size
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.prompt_renderer import PromptRenderer, RenderedPrompt
from workbench.engines.text.tokenizer import spell
from workbench.types.errors import InputError
from workbench.types.events import Accepted, Echo, Finished, Usage
from workbench.types.generation import Generation, TokenRules
from workbench.types.options import Sampling
from workbench.types.plan import Plan
from workbench.types.requests import AnyRequest, Request, needs_model


class GenerationInputProcessor(InputProcessor):
    """A GenerationInputProcessor applies the chat template, reads the media and compiles the grammar."""

    def __init__(self, runner: Runner, plan: Plan, telemetry: Telemetry, on_ready: OnReady) -> None:
        info = runner.info
        assert info.context
        self._context, self._mm_encoder = info.context, runner.mm_encoder
        self._runner, self._renderer = runner, _renderer_for(runner)
        self._adapters = LoadedAdapters(runner)
        queue_names = ["plain", "large", "grammar", "background"]
        if self._mm_encoder:
            queue_names.append("media")
        super().__init__(queue_names, info, plan, telemetry, on_ready)

    def _follow_model(self) -> None:
        self._runner.refresh_info()
        self._info = self._runner.info
        if self._runner.tokenizer is not self._renderer.tokenizer:
            self._renderer = _renderer_for(self._runner)

    def _queue_for(self, request: AnyRequest) -> str:
        if request.priority < 0:
            return "background"
        if request.media and self._mm_encoder:
            return "media"
        if request.adapter and request.adapter not in self._adapters:
            return "large"
        by_size = super()._queue_for(request)
        has_grammar = request.constraint or request.callable_tools
        return "grammar" if has_grammar and by_size == "plain" else by_size

    def _process(self, submission: Submission) -> GenerationState | None:
        request, stream = submission.request, submission.stream
        assert request.task == "generate"
        self._check(request)
        if request.origin == "trial":  # stopping an adapter sends one
            self._adapters.drop_stopped()
        rendered, tokenizer = self._renderer.render(request), self._renderer.tokenizer
        mm_inputs = self._read_media(request, rendered)
        token_ids = (
            rendered.chat.with_prefill(mm_inputs.token_ids)
            if mm_inputs and rendered.chat
            else rendered.token_ids
        )
        is_scored = request.echo and request.sampling.num_alternatives is not None
        if not needs_model(request):
            for event in (Accepted(len(token_ids)), Echo(token_ids, spell(tokenizer, token_ids), [])):
                stream.put(event)
            stream.put(Finished("length", Usage(len(token_ids), 0, 0)))
            return None
        if not token_ids:
            raise InputError("The prompt is empty.", "Give the model some text to continue.", option="prompt")
        if len(token_ids) + request.generate > self._context:
            raise too_long(len(token_ids), self._context)
        if (highest := max(rendered.token_ids)) >= tokenizer.vocab_size and not mm_inputs:
            raise InputError(
                f"The model has no embedding for the prompt's token {spell(tokenizer, [highest])}.",
                "Leave it out, or call resize_token_embeddings() before the model is trained and saved.",
            )
        matcher = self._renderer.matcher(request, rendered.grammar) if rendered.grammar else None
        first_scored = 1 if request.is_chat else request.score_from
        generation = self._generation_for(request)
        rendered = dataclasses.replace(rendered, end_ids=rendered.end_ids.union(generation.end_ids))
        sequence = Sequence(
            id=request.id,
            number=submission.number,
            token_ids=token_ids,
            sampling=_with_defaults(
                request.sampling, generation.defaults, room=self._context - len(token_ids)
            ),
            rules=None if generation.rules == TokenRules() else generation.rules,
            end_ids=frozenset(i for i in rendered.end_ids if 0 <= i < tokenizer.vocab_size),
            priority=request.priority,
            reuse_prefix=request.reuse_prefix and self._plan.prefix_cache,
            cache_keys=_cache_keys(request, mm_inputs),
            mm_inputs=mm_inputs,
            score_from=first_scored if is_scored and first_scored < len(token_ids) else None,
        )
        self._add_interventions(sequence, request)
        is_recorded = self._plan.options.record
        budget = self._reasoning_budget(request, rendered)
        return GenerationState(
            submission, sequence, tokenizer, rendered, matcher, budget, is_recorded=is_recorded
        )

    def _generation_for(self, request: Request) -> Generation:
        """Return the model's settings, or the adapter's, whose end tokens add to the model's."""
        of_model, tokenizer = (
            Generation(defaults=self._info.defaults, rules=self._info.rules),
            self._renderer.tokenizer,
        )
        if not (adapter := request.adapter):
            return of_model
        own = adapter.generation or of_model
        end_id = tokenizer.find(adapter.end_token) if adapter.end_token else None
        end_ids = own.end_ids if end_id is None else (*own.end_ids, end_id)
        return replace(
            own, end_ids=() if request.constraint else end_ids, rules=own.rules.within(tokenizer.vocab_size)
        )

    def _add_interventions(self, sequence: Sequence, request: Request) -> None:
        """Give a sequence its capture, steering and adapter. The last two enter the hashes of its blocks."""
        if asked := request.capture:
            start = max(0, asked.start + sequence.num_tokens if asked.start < 0 else asked.start)
            num_new = (sequence.sampling.max_tokens or 0) if request.generate else 0
            if self._info.internals:
                check_capture_size(asked, self._info.internals, sequence.num_tokens + num_new - start)
            sequence.capture = CaptureState(asked, start, start)
        reply_start = 0 if sequence.score_from == 1 else sequence.num_context_tokens
        for vector in request.steering:
            start = reply_start if vector.start is None else vector.start
            sequence.steering += (replace(vector, start=start),)
            sequence.add_cache_key((start, sha256(vector.point.encode() + vector.values).digest()))
        if adapter := request.adapter:
            sequence.adapter = self._adapters.get(adapter)
            sequence.add_cache_key((0, f"adapter {adapter.file}".encode()))
        if request.has_tempered_logprobs:
            sequence.logprob_temperature = sequence.sampling.temperature or 1

    def _reasoning_budget(self, request: Request, rendered: RenderedPrompt) -> ReasoningBudget | None:
        if not (request.is_chat and rendered.parser) or request.reasoning_budget is None:
            return None
        return ReasoningBudget(request.reasoning_budget, rendered.parser, self._renderer)

    def _read_media(self, request: Request, rendered: RenderedPrompt) -> MultiModalInputs | None:
        if not (self._mm_encoder and request.media):
            return None
        media_chat = None if request.is_chat else request.media_chat
        chat = (self._renderer.render(media_chat) if media_chat else rendered).chat
        assert chat
        mm_inputs = self._mm_encoder.read(chat.conversation, chat.variables, request.media)
        read = chat.with_prefill(mm_inputs.token_ids)
        if media_chat and rendered.token_ids[: len(read)] != read:
            raise InputError("The model now reads these images differently.", "Ask again from the start.")
        return mm_inputs

    def _check(self, request: Request) -> None:
        check_prompt_size(request, self._context)
        prompt = "" if request.is_chat else request.prompt
        given = {
            "prompt": [] if isinstance(prompt, str) else prompt,
            "logit_bias": request.sampling.logit_bias or (),
            "stop_token_ids": request.sampling.stop_ids,
        }
        limit = self._renderer.tokenizer.vocab_size
        for option, token_ids in given.items():
            for token_id in token_ids:
                if not 0 <= token_id < limit:
                    raise InputError(
                        f"{option} has the token id {token_id}, but this model's ids run from 0 to "
                        f"{limit - 1}.",
                        option=option,
                    )


def _renderer_for(runner: Runner) -> PromptRenderer:
    tokenizer, info = runner.tokenizer, runner.info
    return PromptRenderer(tokenizer, info.tool_format, info.reply_prefix)


def _cache_keys(request: Request, mm_inputs: MultiModalInputs | None) -> list[tuple[int, bytes]]:
    keys = [(each.positions[0], each.key) for each in mm_inputs.placeholders] if mm_inputs else []
    if request.cache_salt:
        keys.append((0, f"salt {request.cache_salt}".encode()))
    return keys


def _with_defaults(asked: Sampling, defaults: Sampling, room: int) -> Sampling:
    """Fill in the model's defaults, a seed and the token limit."""
    return replace(
        asked.with_defaults(defaults),
        max_tokens=min(room, asked.max_tokens or max(defaults.max_tokens or room, asked.min_tokens)),
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
    )
