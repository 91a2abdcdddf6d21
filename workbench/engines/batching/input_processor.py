"""From a Request to a Job, or a refusal."""

import secrets
from collections.abc import Callable

from msgspec.structs import replace

from workbench.engines.base import check_able, too_long
from workbench.engines.batching.lanes import LARGE_CHARS, Lanes, Submission
from workbench.engines.batching.multimodal import MultiModalInputs, Seer
from workbench.engines.batching.request_state import RequestState
from workbench.engines.batching.runner import Runner
from workbench.engines.batching.sequence import Sequence
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.prompt_renderer import PromptRenderer, RenderedPrompt
from workbench.engines.text.tokenizer import spell
from workbench.types.errors import ContextLengthError, InputError
from workbench.types.events import Accepted, Echo, Finished, Usage
from workbench.types.options import Sampling
from workbench.types.plan import Plan
from workbench.types.requests import AnyRequest, ChatRequest, CompletionRequest, PoolRequest, Request

_HOPELESS_CHARS = 1_000_000  # and more than this many for each token of the context:
_CHARS_PER_TOKEN = 16


class InputProcessor:
    def __init__(
        self, runner: Runner, plan: Plan, telemetry: Telemetry, hand_on: Callable[[RequestState], None]
    ) -> None:
        assert runner.info.context
        self._info, self._context = runner.info, runner.info.context
        self._renderer = PromptRenderer(runner.tokenizer, runner.info.tool_format, runner.info.reply_opening)
        self._mm_encoder = runner.mm_encoder if isinstance(runner, Seer) else None
        self._plan, self._hand_on = plan, hand_on
        names = ["plain", "large", "grammar", "background", *["media"] * bool(self._mm_encoder)]
        self._lanes = Lanes(names, self._admit, telemetry, plan.engine)

    def add(self, request: AnyRequest, stream: EventStream) -> None:
        self._lanes.put(self._lane(request), request, stream)

    def close(self) -> None:
        self._lanes.close()

    def _lane(self, request: AnyRequest) -> str:
        if isinstance(request, PoolRequest):
            return "plain"
        if request.priority < 0:
            return "background"
        if request.media and self._mm_encoder:
            return "media"
        has_grammar = request.constraint or (isinstance(request, ChatRequest) and request.callable_tools)
        return "large" if _size(request) > LARGE_CHARS else "grammar" if has_grammar else "plain"

    def _admit(self, submission: Submission) -> None:
        request, stream, submitted, number = submission
        check_able(request, self._info)
        assert not isinstance(request, PoolRequest)
        self._check(request)
        rendered, tokenizer = self._renderer.render(request), self._renderer.tokenizer
        mm_inputs = self._see(request, rendered)
        token_ids = (
            list(mm_inputs.token_ids)
            if mm_inputs and isinstance(request, ChatRequest)
            else rendered.token_ids
        )
        is_scored = request.echo and request.sampling.num_alternatives is not None
        if not (request.generate or is_scored):
            for event in (Accepted(len(token_ids)), Echo(token_ids, spell(tokenizer, token_ids), [])):
                stream.put(event)
            stream.put(Finished("length", Usage(len(token_ids), 0, 0)))
            return
        if not token_ids:
            raise InputError("The prompt is empty.", "Give the model some text to continue.", option="prompt")
        if len(token_ids) + request.generate > self._context:
            raise too_long(len(token_ids), self._context)
        matcher = self._renderer.matcher(request, rendered.grammar) if rendered.grammar else None
        first_scored = request.score_from if isinstance(request, CompletionRequest) else 1
        sequence = Sequence(
            id=request.id,
            number=number,
            token_ids=token_ids,
            sampling=_settle(request.sampling, self._info.defaults, room=self._context - len(token_ids)),
            priority=request.priority,
            reuse_prefix=request.reuse_prefix and self._plan.prefix_cache,
            cache_keys=[(placeholder.positions[0], placeholder.key) for placeholder in mm_inputs.placeholders]
            if mm_inputs
            else [],
            mm_inputs=mm_inputs,
            allowed_tokens=matcher.mask if matcher else None,
            score_from=first_scored if is_scored and first_scored < len(token_ids) else None,
        )
        state = RequestState(
            request,
            sequence,
            tokenizer,
            rendered,
            matcher,
            stream,
            submitted,
            is_recorded=self._plan.options.record,
        )
        stream.put(Accepted(len(token_ids)))
        self._hand_on(state)

    def _see(self, request: Request, rendered: RenderedPrompt) -> MultiModalInputs | None:
        if not (self._mm_encoder and request.media):
            return None
        opening = request.opening if isinstance(request, CompletionRequest) else None
        chat = (self._renderer.render(opening) if opening else rendered).chat
        assert chat
        mm_inputs = self._mm_encoder.read(chat.conversation, chat.variables, request.media)
        if opening and rendered.token_ids[: len(mm_inputs.token_ids)] != mm_inputs.token_ids:
            raise InputError("The model now reads these images differently.", "Ask again from the start.")
        return mm_inputs

    def _check(self, request: Request) -> None:
        if (size := _size(request)) > max(_HOPELESS_CHARS, _CHARS_PER_TOKEN * self._context):
            raise ContextLengthError(
                f"The prompt has {size} characters, far too many for {self._context} tokens.",
                "Shorten the prompt.",
            )
        prompt = request.prompt if isinstance(request, CompletionRequest) else ""
        given = {
            "prompt": [] if isinstance(prompt, str) else prompt,
            "logit_bias": request.sampling.logit_bias or (),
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


def _size(request: Request) -> int:
    if isinstance(request, CompletionRequest):
        return len(request.prompt) + len(request.suffix or "")
    calls = (call.arguments for message in request.messages for call in message.tool_calls)
    tools = (text for tool in request.tools for text in (tool.description, tool.parameters))
    texts = (*(message.content for message in request.messages), *calls, *tools, request.chat_template_kwargs)
    return sum(len(text) + 1 for text in texts)


def _settle(asked: Sampling, defaults: Sampling, room: int) -> Sampling:
    """Fill in the model's defaults, a seed and the token limit."""
    return replace(
        asked.with_defaults(defaults),
        max_tokens=min(room, asked.max_tokens or room),
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
    )
