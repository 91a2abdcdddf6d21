"""From a Request to a Job, or a refusal, on threads that hold up no running stream."""

import secrets
import threading
import time
import traceback
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue

from msgspec.structs import replace

from workbench.engines.base import cannot_chat, too_long
from workbench.engines.batching.job import Job
from workbench.engines.batching.sequence import Sequence
from workbench.engines.diagnosis import diagnose
from workbench.engines.stream import EventStream
from workbench.engines.telemetry import Telemetry
from workbench.engines.text.style import Style
from workbench.engines.text.tokenizer import Tokenizer, spell
from workbench.types.errors import ContextLengthError, EngineError, Failure, InputError, WorkbenchError
from workbench.types.events import Accepted, Echo, Failed, Finished, Usage
from workbench.types.options import Sampling
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import ChatRequest, CompletionRequest, Request

_LARGE_CHARS = 50_000
_HOPELESS_CHARS = 1_000_000  # and more than this many for each token of the context:
_CHARS_PER_TOKEN = 16

_Submission = tuple[Request, EventStream, float, int]


class Intake:
    """Large prompts, grammars and background work have a lane each: an ordinary request waits behind none."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        info: EngineInfo,
        plan: Plan,
        telemetry: Telemetry,
        hand_on: Callable[[Job], None],
    ) -> None:
        assert info.context
        self._style, self._info, self._context = (
            Style(tokenizer, info.tool_format),
            info,
            info.context,
        )
        self._plan, self._telemetry, self._hand_on = plan, telemetry, hand_on
        self._numbers = count(1)
        self._lanes: dict[str, SimpleQueue[_Submission | None]] = {
            name: SimpleQueue() for name in ("plain", "large", "grammar", "background")
        }
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name="workbench-intake", daemon=True)
            for lane in self._lanes.values()
        ]
        for thread in self._threads:
            thread.start()

    def add(self, request: Request, stream: EventStream) -> None:
        has_grammar = request.constraint or (isinstance(request, ChatRequest) and request.callable_tools)
        lane = "large" if _size(request) > _LARGE_CHARS else "grammar" if has_grammar else "plain"
        self._lanes["background" if request.priority < 0 else lane].put(
            (request, stream, request.submitted or time.time(), next(self._numbers))
        )

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, lane: SimpleQueue[_Submission | None]) -> None:
        for request, stream, submitted, number in iter(lane.get, None):
            try:
                if stream.cancelled:
                    stream.put(Accepted(None))
                    stream.put(Finished("cancelled", Usage(None, 0)))
                if not stream.ended:
                    self._admit(request, stream, submitted, number)
            except WorkbenchError as error:
                stream.put(Failed(Failure.of(error)))
            except Exception as error:
                self._telemetry.log(traceback.format_exc())
                stream.put(
                    Failed(Failure.of(diagnose(EngineError, "Tokenising failed", error, self._plan.engine)))
                )

    def _admit(self, request: Request, stream: EventStream, submitted: float, number: int) -> None:
        self._check(request)
        prepared, tokenizer = self._style.prepare(request), self._style.tokenizer
        token_ids, is_scored = (
            prepared.token_ids,
            request.echo and request.sampling.num_alternatives is not None,
        )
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

    def _check(self, request: Request) -> None:
        if isinstance(request, ChatRequest) and "chat" not in self._info.capabilities:
            raise cannot_chat()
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
