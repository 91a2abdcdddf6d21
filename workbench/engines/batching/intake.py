"""From a Request to a Job, or a refusal."""

import secrets
from collections.abc import Callable

from msgspec.structs import replace

from workbench.engines.base import check_able, too_long
from workbench.engines.batching.job import Job
from workbench.engines.batching.lanes import LARGE_CHARS, Lanes, Submission
from workbench.engines.batching.runner import Runner
from workbench.engines.batching.sequence import Sequence
from workbench.engines.batching.sight import Seer, Sight
from workbench.engines.stream import EventStream
from workbench.engines.telemetry import Telemetry
from workbench.engines.text.style import Prepared, Style
from workbench.engines.text.tokenizer import spell
from workbench.types.errors import ContextLengthError, InputError
from workbench.types.events import Accepted, Echo, Finished, Usage
from workbench.types.options import Sampling
from workbench.types.plan import Plan
from workbench.types.requests import AnyRequest, ChatRequest, CompletionRequest, PoolRequest, Request

_HOPELESS_CHARS = 1_000_000  # and more than this many for each token of the context:
_CHARS_PER_TOKEN = 16


class Intake:
    def __init__(
        self, runner: Runner, plan: Plan, telemetry: Telemetry, hand_on: Callable[[Job], None]
    ) -> None:
        assert runner.info.context
        self._info, self._context = runner.info, runner.info.context
        self._style = Style(runner.tokenizer, runner.info.tool_format, runner.info.reply_opening)
        self._eyes = runner.eyes if isinstance(runner, Seer) else None
        self._plan, self._hand_on = plan, hand_on
        names = ["plain", "large", "grammar", "background", *["media"] * bool(self._eyes)]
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
        if request.media and self._eyes:
            return "media"
        has_grammar = request.constraint or (isinstance(request, ChatRequest) and request.callable_tools)
        return "large" if _size(request) > LARGE_CHARS else "grammar" if has_grammar else "plain"

    def _admit(self, submission: Submission) -> None:
        request, stream, submitted, number = submission
        check_able(request, self._info)
        assert not isinstance(request, PoolRequest)
        self._check(request)
        prepared, tokenizer = self._style.prepare(request), self._style.tokenizer
        sight = self._see(request, prepared)
        token_ids = (
            list(sight.token_ids) if sight and isinstance(request, ChatRequest) else prepared.token_ids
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
        guide = self._style.guide(request, prepared.grammar) if prepared.grammar else None
        first_scored = request.score_from if isinstance(request, CompletionRequest) else 1
        sequence = Sequence(
            id=request.id,
            number=number,
            token_ids=token_ids,
            sampling=_settle(request.sampling, self._info.defaults, room=self._context - len(token_ids)),
            priority=request.priority,
            reuse_prefix=request.reuse_prefix and self._plan.prefix_cache,
            cache_keys=[(shown.positions[0], shown.key) for shown in sight.shown] if sight else [],
            sight=sight,
            allowed_tokens=guide.mask if guide else None,
            score_from=first_scored if is_scored and first_scored < len(token_ids) else None,
        )
        job = Job(
            request,
            sequence,
            tokenizer,
            prepared,
            guide,
            stream,
            submitted,
            is_recorded=self._plan.options.record,
        )
        stream.put(Accepted(len(token_ids)))
        self._hand_on(job)

    def _see(self, request: Request, prepared: Prepared) -> Sight | None:
        if not (self._eyes and request.media):
            return None
        opening = request.opening if isinstance(request, CompletionRequest) else None
        chat = (self._style.prepare(opening) if opening else prepared).chat
        assert chat
        sight = self._eyes.read(chat.conversation, chat.variables, request.media)
        if opening and prepared.token_ids[: len(sight.token_ids)] != sight.token_ids:
            raise InputError("The model now reads these pictures differently.", "Ask again from the start.")
        return sight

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
        limit = self._style.tokenizer.vocab_size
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
