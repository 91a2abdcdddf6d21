"""Translate our requests into a server's JSON, and its chunks and errors into our types."""

import json
import math
import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx
from msgspec.structs import replace

from workbench.engines.external.abilities import constraint_fields, prompt_fields
from workbench.engines.external.dialects import Dialect
from workbench.engines.text.reply_parser import Parts, ReplyParser
from workbench.engines.text.tool_formats import FORMATS
from workbench.types import errors
from workbench.types.checking import changed
from workbench.types.errors import Failure, InputError, WorkbenchError
from workbench.types.events import FinishReason, Token, Usage
from workbench.types.requests import AnyRequest, Request, ToolCall, new_call_id

Json = dict[str, Any]
_TOO_LONG = re.compile(
    r"context (length|size|window)|model length|max_tokens must be at least 1, got 0"
    r"|input .*too large|does not fit the model"
)
_PROMPT_SIZE = re.compile(
    r"(?:resulted in |request has |at least |request \(|input \()(\d+) (?:input )?tokens"
)
_CONTEXT_SIZE = re.compile(r"context (?:length|size) (?:is |of |\()(\d+) tokens")
_REFUSED = re.compile("input is not supported|input .*too large")  # llama-server gives these a 500
_ENDED = {
    *("stop", "eos", "eos_token", "end_turn", "stop_sequence", "stop_token", "word", "complete"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
}
_CUT = {"length", "limit", "max_tokens", "max_length", "model_length", "model_context_window_exceeded"}
_SHORTEST_SECRET = 8
_MAX_ZEROS = 12
_NOT_FINITE = "The model's log-probabilities are NaN or infinite."


def request_body(request: Request, model: str, dialect: Dialect) -> Json:
    """Return the body of a streaming request. Raise InputError for anything that the server would ignore."""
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
    if request.cache_salt and "cache_salt" in dialect.abilities:
        body["cache_salt"] = request.cache_salt
    if not request.reuse_prefix and dialect.no_reuse:
        body |= {name: uuid4().hex if value is None else value for name, value in dialect.no_reuse.items()}
    if "logprobs" in body:
        count = body["logprobs"] or 1  # some servers take 0 for none
        body |= {"logprobs": True, "top_logprobs": count} if request.is_chat else {"logprobs": count}
    if request.constraint:
        body |= constraint_fields(request.constraint, dialect, is_chat=request.is_chat)
    return body | prompt_fields(request, dialect)


class ChunkReader:
    """A ChunkReader parses the streamed chunks of one reply, and collects its usage and finish reason."""

    def __init__(self, request: AnyRequest) -> None:
        self.usage = Usage()
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._num_alternatives = request.sampling.num_alternatives or 0
        self._stop_strings = request.sampling.stop_strings
        # Not every server splits reasoning off.
        self._parser = ReplyParser(FORMATS["hermes"], may_think=request.is_chat and not request.constraint)
        self._is_after_reasoning = False
        self._calls: list[Json] = []  # they arrive in fragments
        is_free = not (request.constraint or request.sampling.logit_bias) and request.origin != "trial"
        self._num_zeros: int | None = 0 if is_free else None  # the self-test has a verdict of its own

    def read(self, chunk: Json) -> tuple[Parts, list[Token]]:
        """Return a chunk's text and reasoning, and its tokens as far as the server reports them."""
        choice = (chunk.get("choices") or [{}])[0]
        if problem := chunk.get("error") or choice.get("error") or (chunk if _is_error(chunk) else None):
            code = problem.get("code") if isinstance(problem, dict) else None
            raise error_of(code if isinstance(code, int) else 500, json.dumps({"error": problem}))
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", self.usage.cached_tokens)
            self.usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), cached)
        if (cached := (chunk.get("timings") or {}).get("cache_n")) is not None:  # llama-server
            self.usage = Usage(self.usage.prompt_tokens, self.usage.completion_tokens, cached)
        self.finish_reason = _finish_reason(choice.get("finish_reason")) or self.finish_reason
        if (stop := choice.get("stop_reason") or choice.get("matched_stop")) in self._stop_strings:
            self.stop_string = stop
        delta = choice.get("delta") or {}
        for fragment in delta.get("tool_calls") or ():
            self._add_fragment(fragment)
        text = delta.get("content") or delta.get("refusal") or choice.get("text") or ""
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        tokens = self._tokens(choice, reasoning + text)
        self._check_numerics(tokens, reasoning + text)
        if reasoning or self._is_after_reasoning:
            text = text.lstrip()
            self._is_after_reasoning = not text
        parts = self._parser.push(text)
        parts.reasoning += reasoning
        return parts, tokens

    def finish(self) -> Parts:
        """Return the held-back text and the tool calls. An incomplete call is text, as on our own runners."""
        parts = self._parser.finish()
        for call in self._calls:
            try:
                arguments = call["arguments"] or ("" if self.finish_reason == "length" else "{}")
                if not call["name"] or not isinstance(json.loads(arguments), dict):
                    raise ValueError
                is_new = call["id"] and all(other.id != call["id"] for other in parts.calls)
                parts.calls.append(ToolCall(call["id"] if is_new else new_call_id(), call["name"], arguments))
            except ValueError:
                parts.text += f"{call['name']}({call['arguments']}"
        if parts.calls and self.finish_reason != "length":
            self.finish_reason = "tool_calls"
        return parts

    def token(self, entry: Json) -> Token:
        others = entry.get("top_logprobs") or []
        if not all(item["logprob"] is not None and item["logprob"] < math.inf for item in (entry, *others)):
            raise errors.NumericsError(_NOT_FINITE)  # JSON has no NaN, so it mostly arrives as null
        others = sorted(others, key=lambda other: -other["logprob"])
        utf8 = bytes(entry.get("bytes") or entry["token"].encode(errors="replace"))
        alternatives = tuple(map(self.token, others[: self._num_alternatives]))
        return Token(entry.get("id"), utf8, entry["logprob"], alternatives)

    def _check_numerics(self, tokens: list[Token], text: str) -> None:
        """Raise NumericsError if token 0 comes again and again, as it does once the logits are NaN.

        In most vocabularies it is "!", for whose runs a sound model has other tokens.
        """
        if self._num_zeros is None:
            return
        ids = [token.id for token in tokens if token.id is not None]
        for is_zero in [token_id == 0 for token_id in ids] or ([text == "!"] if text else []):
            self._num_zeros = self._num_zeros + 1 if is_zero else 0
        if self._num_zeros >= _MAX_ZEROS:
            raise errors.NumericsError(
                'The model writes token 0 ("!!!!") over and over, as it does when its logits are NaN.',
                "Run it with a wider dtype or another quantization.",
            )

    def _add_fragment(self, fragment: Json) -> None:
        function, index = fragment.get("function") or {}, fragment.get("index")
        call = next((call for call in reversed(self._calls) if call["index"] == index), None)
        # Some servers give every call the same index.
        if call is None or (function.get("name") and fragment.get("id") not in (None, "", call["id"])):
            self._calls.append(
                call := {"index": index, "id": fragment.get("id"), "name": "", "arguments": ""}
            )
        call["name"] = function.get("name") or call["name"]
        call["arguments"] += function.get("arguments") or ""

    def _tokens(self, choice: Json, text: str) -> list[Token]:
        ids, logprobs = choice.get("token_ids") or [], choice.get("logprobs") or {}
        entries = logprobs.get("content") or from_columns(logprobs)
        if not entries:
            is_own = len(ids) == 1 and not self._stop_strings  # or the server holds text back
            return [Token(token_id, text.encode() if is_own else b"") for token_id in ids]
        if len(ids) == len(entries):
            entries = [entry | {"id": token_id} for entry, token_id in zip(entries, ids, strict=True)]
        return list(map(self.token, entries))


def from_columns(logprobs: Json) -> list[Json]:
    """Convert the column-wise log-probabilities of /completions to the per-token entries of a chat."""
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


def has_output(chunk: Json) -> bool:
    """Return whether a chunk holds any part of a reply. Some servers send empty ones as a keep-alive."""
    choice = (chunk.get("choices") or [{}])[0]
    parts = (value for name, value in (choice.get("delta") or {}).items() if name != "role")
    return any(parts) or any(map(choice.get, ("text", "token_ids", "finish_reason")))


def _is_error(chunk: Json) -> bool:
    """Return whether a chunk is itself an error, and not a piece of the reply."""
    if "error" in (chunk.get("object"), chunk.get("type"), chunk.get("status")):
        return True
    if any(value for name, value in chunk.items() if name.startswith("error")):
        return True
    return not (chunk.get("choices") or chunk.get("usage")) and any(
        map(chunk.get, ("message", "detail", "code"))
    )


def _finish_reason(reason: object) -> FinishReason | None:
    """Translate a finish reason. An unknown one is an error, since the reply may be incomplete."""
    if not (name := reason.get("type") if isinstance(reason, dict) else reason):
        return None
    if (word := str(name).lower()) in _ENDED or word in _CUT:
        return "stop" if word in _ENDED else "length"
    words = reason.get("message") if isinstance(reason, dict) else None
    cause = f"The server broke the reply off ({excerpt(f'{name}: {words}' if words else str(name))})."
    error = errors.EngineError(cause, "Its log may say why.")
    raise errors.passing(error) if word in ("abort", "error") else error


def excerpt(message: str) -> str:
    """Shorten a server's message between two words, so that no piece of a key escapes `without_key`."""
    return message if len(message) <= 400 else re.sub(r"[^\s\"']*$", "", message[:400]) + "…"


def without_key(error: WorkbenchError, key: str | None) -> Failure:
    """Return an error as a Failure, without the API key that the server may have quoted."""
    failure = Failure.of(error)
    if not key:
        return failure
    spellings = {key, quote(key, safe=""), json.dumps(key)[1:-1], repr(key)[1:-1]}
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    if len(key) < _SHORTEST_SECRET:  # such a word also stands within others
        pattern = rf"(?<!\w)(?:{pattern})(?!\w)"
    return replace(
        failure, **{name: re.sub(pattern, "[key]", getattr(failure, name)) for name in ("cause", "detail")}
    )


def error_in(response: httpx.Response) -> WorkbenchError:
    """Return the WorkbenchError for a response that has been read, with the wait that it asks for."""
    return error_of(response.status_code, response.text, _retry_after_s(response.headers))


def _retry_after_s(headers: httpx.Headers) -> float:
    """Read Retry-After, which is a number of seconds or a date. OpenAI's own header has milliseconds."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000 if "retry-after-ms" in headers else float(value)
        return max(0, seconds) if math.isfinite(seconds) else 0
    if until := parsedate_tz(value):
        sent = parsedate_tz(headers.get("date", ""))  # the two clocks may differ
        return max(0, mktime_tz(until) - (mktime_tz(sent) if sent else time.time()))
    return 0


def error_of(status: int, body: str, retry_after_s: float = 0) -> WorkbenchError:
    """Return the WorkbenchError for a server's error response."""
    try:
        problem = json.loads(body)
        problem = problem.get("error") or problem.get("detail") or problem
        body = str(problem.get("message") or problem) if isinstance(problem, dict) else str(problem)
    except (ValueError, AttributeError):
        pass  # a proxy's page, perhaps
    message = " ".join(body.split()).rstrip(".")
    cause = f"The server answered {status}: {excerpt(message)}."
    if status in (401, 403):
        return errors.UnavailableError(
            f"The server wants a key, or another one (HTTP {status}).",
            "Attach it with --api-key-from NAME, the name of a variable that holds the key.",
        )
    if "Out of range float values are not JSON compliant" in message:
        return errors.NumericsError(_NOT_FINITE)
    if status in (400, 413, 422, 501) or _REFUSED.search(message):
        return _too_long(cause) if _TOO_LONG.search(message) else InputError(cause)
    if status not in (404, 408, 429) and status < 500:  # some gateways say 404 while their server restarts
        return errors.EngineError(cause)
    kind = {429: errors.QueueFullError, 500: errors.EngineError}.get(status, errors.UnavailableError)
    remedy = f"It asks for a wait of {math.ceil(retry_after_s)} s." if retry_after_s else ""
    return errors.passing(kind(cause, remedy), retry_after_s)


def _too_long(cause: str) -> errors.ContextLengthError:
    error = errors.ContextLengthError(cause)
    if (prompt := _PROMPT_SIZE.search(cause)) and (context := _CONTEXT_SIZE.search(cause)):
        error._sizes = (int(prompt[1]), int(context[1]))
    return error
