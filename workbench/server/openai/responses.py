"""These routes implement OpenAI's /v1/responses."""

import asyncio

from fastapi import HTTPException, Request
from fastapi.responses import Response

from workbench.server.chat import submit_chat
from workbench.server.content_blocks import ContentBlocks
from workbench.server.http.routing import event_response, json_response, new_router
from workbench.server.openai.formats import Json
from workbench.server.openai.response_input import ResponsesBody
from workbench.server.openai.response_output import ResponseOutput
from workbench.server.openai.response_store import MAX_RESPONSES, ResponseStore, Stored
from workbench.server.tokens import tokenize_chat
from workbench.server.traffic.call import call_of, model_of
from workbench.types.errors import InputError

router = new_router()
_GONE = f"Only the last {MAX_RESPONSES} are kept, and only while the endpoint runs"


@router.post("/v1/responses")
async def create(body: ResponsesBody, http: Request) -> Response:
    deployment, store = model_of(http, body.model), http.app.state.responses
    items = items_of(body, store)
    chat, toolbox = await asyncio.to_thread(body.chat, items)
    _, [stream] = await submit_chat(http, deployment, chat)

    def keep(response: Json) -> None:
        if response["store"]:
            store.put(response, [*items, *(response["output"] or [{"role": "assistant"}])])

    output, blocks = (
        ResponseOutput(body, call_of(http).id, deployment.name, toolbox, keep),
        ContentBlocks(stream),
    )
    if body.stream:
        return event_response(http, output.events(blocks), lambda: output.so_far(blocks))
    await blocks.complete()
    return json_response(output.finish(blocks))


@router.post("/v1/responses/input_tokens")
async def count_tokens(body: ResponsesBody, http: Request) -> Response:
    chat, _ = await asyncio.to_thread(body.chat, items_of(body, http.app.state.responses))
    token_ids = await tokenize_chat(http, model_of(http, body.model), chat)
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


@router.post("/v1/responses/compact", include_in_schema=False)
async def compact() -> Response:
    raise InputError("/v1/responses/compact is not supported.", "Ask the model for a summary, and send that.")


@router.get("/v1/responses/{response_id}")
async def retrieve(response_id: str, http: Request) -> Response:
    return json_response(_stored(http, response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete(response_id: str, http: Request) -> Response:
    _stored(http, response_id)
    http.app.state.responses.remove(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _stored(http: Request, response_id: str) -> Stored:
    store: ResponseStore = http.app.state.responses
    if stored := store.get(response_id):
        return stored
    raise HTTPException(404, f"There is no such response. {_GONE}")


def items_of(body: ResponsesBody, store: ResponseStore) -> list[Json]:
    """Return the items of any previous response, and then the body's own."""
    own = list(map(store.resolve, body.items()))
    if not body.previous_response_id:
        return own
    if (previous := store.get(body.previous_response_id)) is None:
        raise InputError("There is no such previous response.", f"{_GONE}.", option="previous_response_id")
    return [*previous.items, *own]
