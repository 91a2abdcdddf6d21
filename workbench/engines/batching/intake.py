"""From a Request to a Sequence, or a refusal."""

import secrets

from msgspec.structs import replace

from workbench.engines.base import cannot_chat, too_long
from workbench.engines.batching.sequence import Sequence
from workbench.engines.text.chat import encode_chat
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import InputError
from workbench.types.options import Sampling
from workbench.types.records import EngineInfo
from workbench.types.requests import ChatRequest, Request


def make_sequence(
    request: Request, tokenizer: Tokenizer, info: EngineInfo, *, number: int, prefix_cache: bool
) -> Sequence:
    assert info.context is not None
    token_ids = _encode(request, tokenizer, info)
    if not token_ids:
        raise InputError("The prompt is empty.", "Give the model some text to continue.", option="prompt")
    if len(token_ids) >= info.context:
        raise too_long(len(token_ids), info.context)
    _check_ids(list(request.sampling.logit_bias or ()), tokenizer, "logit_bias")
    return Sequence(
        id=request.id,
        number=number,
        token_ids=token_ids,
        sampling=_settle(request.sampling, info.defaults, room=info.context - len(token_ids)),
        priority=request.priority,
        reuse_prefix=request.reuse_prefix and prefix_cache,
    )


def _encode(request: Request, tokenizer: Tokenizer, info: EngineInfo) -> list[int]:
    if isinstance(request, ChatRequest):
        if "chat" not in info.capabilities:
            raise cannot_chat()
        return encode_chat(tokenizer, request.messages)
    if isinstance(request.prompt, str):
        return tokenizer.encode(request.prompt)
    _check_ids(request.prompt, tokenizer, "prompt")
    return list(request.prompt)


def _check_ids(token_ids: list[int], tokenizer: Tokenizer, option: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < tokenizer.vocab_size:
            raise InputError(
                f"{option} has the token id {token_id}, but this model's ids run from 0 to "
                f"{tokenizer.vocab_size - 1}.",
                option=option,
            )


def _settle(asked: Sampling, defaults: Sampling, room: int) -> Sampling:
    """Fill in the model's defaults, a seed and the token limit."""
    return replace(
        asked.with_defaults(defaults),
        max_tokens=min(room, asked.max_tokens or room),
        seed=secrets.randbits(63) if asked.seed is None else asked.seed,
    )
