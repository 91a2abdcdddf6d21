"""Our requests in a server's words, and its chunks and errors in ours."""

import json
import math
import re
from typing import Any
from uuid import uuid4

from workbench.engines.external.dialects import Dialect
from workbench.types import errors
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import FinishReason, Token, Usage
from workbench.types.options import Sampling, changed
from workbench.types.requests import ChatRequest, Message, Request

Json = dict[str, Any]
_TOO_LONG = re.compile(r"context (length|size|window)|model length|max_tokens must be at least 1, got 0")
_NOT_FINITE = "The model's log-probabilities are NaN or infinite."


def request_body(request: Request, model: str, dialect: Dialect) -> Json:
    options = changed(request.sampling)
    if options.pop("logprobs", False) is not False:
        options["logprobs"] = request.sampling.num_alternatives
    fields = {"priority": request.priority, "reuse_prefix": not request.reuse_prefix}
    if refused := sorted(dialect.unsupported & {*options, *(name for name in fields if fields[name])}):
        raise InputError(
            f"{refused[0]} cannot be passed to {dialect.title}.", "Leave it out.", option=refused[0]
        )
    if "stop" in options:
        options["stop"] = request.sampling.stop_strings  # llama-server passes over a bare text
    if options.get("top_k", 1) < 1:
        options["top_k"] = dialect.no_top_k
    body = {"model": model, **dialect.extras, **{dialect.options[name]: options[name] for name in options}}
    counting = {"continuous_usage_stats": True} if dialect.counts_as_it_streams else {}
    body |= {"stream": True, "stream_options": {"include_usage": True, **counting}}
    if not request.reuse_prefix and dialect.no_reuse:
        body |= {name: uuid4().hex if value is None else value for name, value in dialect.no_reuse.items()}
    if not isinstance(request, ChatRequest):
        if body.get("logprobs") == 0:
            body["logprobs"] = 1  # some servers take 0 for none
        return body | {"prompt": request.prompt}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"] or 1}
    return body | {"messages": [_message(message) for message in request.messages]}


def _message(message: Message) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


class ChunkReader:
    def __init__(self, sampling: Sampling) -> None:
        self.usage = Usage()
        self.finish_reason: FinishReason | None = None
        self._num_alternatives = sampling.num_alternatives or 0
        self._holds_text_back = bool(sampling.stop)
        self._is_reasoning = False

    def read(self, chunk: Json) -> tuple[str, list[Token]]:
        """A chunk's text, and its tokens as far as the server tells them."""
        if problem := chunk.get("error"):
            code = problem.get("code") if isinstance(problem, dict) else None
            raise error_of(code if isinstance(code, int) else 500, json.dumps(chunk))
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", self.usage.cached_tokens)
            self.usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)
        if (cached := (chunk.get("timings") or {}).get("cache_n")) is not None:  # llama-server
            self.usage = Usage(self.usage.prompt_tokens, self.usage.completion_tokens, cached)
        choice = (chunk.get("choices") or [{}])[0]
        self.finish_reason = _finish_reason(choice.get("finish_reason")) or self.finish_reason
        text = self._text(choice)
        return text, self._tokens(choice, text)

    def _text(self, choice: Json) -> str:
        """Reasoning that the server split off goes back between its tags, where our own runners leave it."""
        delta = choice.get("delta") or {}
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        content: str = delta.get("content") or choice.get("text") or ""
        if reasoning and not self._is_reasoning:
            reasoning, self._is_reasoning = f"<think>{reasoning}", True
        if self._is_reasoning and (content or self.finish_reason == "stop"):
            content, self._is_reasoning = f"</think>{content}", False
        return reasoning + content

    def _tokens(self, choice: Json, text: str) -> list[Token]:
        ids, logprobs = choice.get("token_ids") or [], choice.get("logprobs") or {}
        entries = logprobs.get("content") or _from_columns(logprobs)
        if not entries:
            is_own = len(ids) == 1 and not self._holds_text_back
            return [Token(token_id, text.encode() if is_own else b"") for token_id in ids]
        if len(ids) == len(entries):
            entries = [entry | {"id": token_id} for entry, token_id in zip(entries, ids, strict=True)]
        return list(map(self._token, entries))

    def _token(self, entry: Json) -> Token:
        others = entry.get("top_logprobs") or []
        if not all(item["logprob"] is not None and item["logprob"] < math.inf for item in (entry, *others)):
            raise errors.NumericsError(_NOT_FINITE)  # JSON has no NaN, so it mostly arrives as null
        others = sorted(others, key=lambda other: -other["logprob"])
        utf8 = bytes(entry.get("bytes") or entry["token"].encode(errors="replace"))
        alternatives = tuple(map(self._token, others[: self._num_alternatives]))
        return Token(entry.get("id"), utf8, entry["logprob"], alternatives)


def _from_columns(logprobs: Json) -> list[Json]:
    """The form of /completions."""
    tokens = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": other, "logprob": value} for other, value in (top or {}).items()],
        }
        for token, logprob, top in zip(tokens, logprobs.get("token_logprobs") or [], tops, strict=True)
    ]


def _finish_reason(reason: object) -> FinishReason | None:
    name = reason.get("type") if isinstance(reason, dict) else reason
    if name in ("abort", "error", "content_filter"):
        raise errors.EngineError(f"The server broke the reply off ({name}).", "Its log may say why.")
    return None if not name else "length" if name in ("length", "limit", "max_tokens") else "stop"


def error_of(status: int, body: str) -> WorkbenchError:
    try:
        problem = json.loads(body)
        problem = problem.get("error") or problem.get("detail") or problem
        body = str(problem.get("message") or problem) if isinstance(problem, dict) else str(problem)
    except (ValueError, AttributeError):
        pass  # a proxy's page, perhaps
    message = " ".join(body.split()).rstrip(".")
    cause = f"The server answered {status}: {message[:400]}{'…' * (len(message) > 400)}."
    if status in (401, 403):  # its words may quote the key
        return errors.UnavailableError(
            f"The server wants a key, or another one (HTTP {status}).",
            "Attach it with --api-key-from NAME, the name of a variable that holds the key.",
        )
    if "Out of range float values are not JSON compliant" in message:
        return errors.NumericsError(_NOT_FINITE)
    if status in (400, 413, 422):
        return (errors.ContextLengthError if _TOO_LONG.search(message) else InputError)(cause)
    kinds = {429: errors.QueueFullError, 404: errors.UnavailableError, 503: errors.UnavailableError}
    return kinds.get(status, errors.EngineError)(cause)
