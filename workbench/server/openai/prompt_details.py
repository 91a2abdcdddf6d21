"""Report a prompt's token ids and log-probabilities, as vLLM's return_token_ids and prompt_logprobs do."""

from fastapi import Request as HttpRequest

from workbench.api.deployment import Deployment
from workbench.api.tasks.answer_start import only_tokenizing
from workbench.server.openai.formats import Json
from workbench.server.openai.schemas import Body
from workbench.server.tokens import fetch_echo
from workbench.types.errors import InputError
from workbench.types.events import Token
from workbench.types.options import Sampling
from workbench.types.requests import CompletionRequest, Request


def check_prompt_details(deployment: Deployment, body: Body) -> None:
    """Refuse, before any work, what the model's server would not report."""
    if body.return_token_ids and deployment.info and "return_token_ids" in deployment.info.unsupported:
        cause = f"The server of {deployment.name} reports no token ids, so return_token_ids is not supported."
        raise InputError(cause, "Leave it out.", option="return_token_ids")
    if body.prompt_logprobs and not deployment.has_steps:
        cause = f"The server of {deployment.name} reports no ids of a prompt's alternatives."
        raise InputError(cause, "Set prompt_logprobs to 0.", option="prompt_logprobs")


async def prompt_details(http: HttpRequest, deployment: Deployment, body: Body, request: Request) -> Json:
    """Return the fields that `body` asks for about the prompt of `request`.

    They take requests of their own, so that a reply's logprobs neither score the prompt nor share its number
    of alternatives.
    """
    if not body.return_token_ids and body.prompt_logprobs is None:
        return {}
    tokenizing = only_tokenizing(request)
    token_ids = (await fetch_echo(http, deployment, tokenizing)).token_ids or []
    details: Json = {"prompt_token_ids": token_ids} if body.return_token_ids else {}
    if body.prompt_logprobs is not None:
        scoring = CompletionRequest(
            prompt=token_ids,
            sampling=Sampling(logprobs=body.prompt_logprobs),
            origin=request.origin,
            media_chat=request.media_chat,
            echo=True,
            generate=False,
        )
        tokens = (await fetch_echo(http, deployment, scoring)).tokens
        details["prompt_logprobs"] = list(map(_entry, token_ids, tokens))
    return details


def _entry(token_id: int, token: Token) -> Json | None:
    """Return a position's tokens by id. The prompt's own is first, and has a rank only among the top."""
    if token.logprob is None:
        return None
    ranked = [
        (token_id, None, token),
        *((other.id, rank, other) for rank, other in enumerate(token.alternatives, 1)),
    ]
    return {
        str(at): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
        for at, rank, each in ranked
    }
