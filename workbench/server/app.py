"""The routes."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.stream import EventStream
from workbench.server.answer import Answer
from workbench.server.errors import install_handlers
from workbench.server.gate import MAX_BODY_BYTES, Gate
from workbench.server.schemas import MAX_CHOICES, Body, ChatBody, CompletionBody
from workbench.server.shapes import ChatShape, CompletionShape, Json, Shape
from workbench.types.errors import InputError
from workbench.types.options import Sampling, check_options


def make_app(api_key: str | None, open_answers: set[Answer]) -> ASGIApp:
    app = FastAPI(
        title="Workbench",
        docs_url=None,  # these pages load scripts from a CDN
        redoc_url=None,
        max_body_size=MAX_BODY_BYTES,  # for bodies that state no length
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    install_handlers(app)
    watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def cancel_on_hang_up(http: Request, answer: Answer) -> None:
        # The server also reports a disconnect once the response is complete, which ends any leftovers.
        open_answers.add(answer)
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            open_answers.discard(answer)
            answer.cancel()

    async def generate(
        http: Request, body: Body, shape: Shape, prompts: list[object], submit: Callable[..., EventStream]
    ) -> Response:
        deployment, options, n = running.find_exactly(body.model), body.options(), body.n or 1
        sampling = check_options(Sampling, options)
        if n * len(prompts) > MAX_CHOICES:
            raise InputError(f"One request may ask for at most {MAX_CHOICES} choices.", option="n")
        answer = Answer(
            shape, deployment.name, choices_per_prompt=n, logprobs=sampling.num_alternatives is not None
        )
        watchers.add(watcher := asyncio.create_task(cancel_on_hang_up(http, answer)))
        watcher.add_done_callback(watchers.discard)
        for prompt in prompts:
            for seed in _seeds(sampling.seed, n):
                answer.add(submit(deployment, prompt, options | {"seed": seed}, origin="http"))
        await answer.accepted()
        if not body.stream:
            return JSONResponse(await answer.whole())
        chunks = answer.chunks(include_usage=bool(body.stream_options and body.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(chunks, media_type="text/event-stream", headers=headers)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await generate(http, body, ChatShape(), [body.messages], Deployment.chat)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await generate(http, body, CompletionShape(), body.prompts(), Deployment.complete)

    app.get("/v1/models")(_list_models)
    app.get("/v1/models/{name:path}")(_get_model)
    app.get("/health")(_health)
    return Gate(app, api_key)


def _seeds(seed: int | None, n: int) -> list[int | None]:
    """The first choice equals the answer to n=1. The others are unrelated to it and to the next seed's."""
    if seed is None:
        return [None] * n
    return [seed, *(random.Random(f"{seed} {index}").getrandbits(63) for index in range(1, n))]


def _describe(deployment: Deployment) -> Json:
    return {
        "id": deployment.name,
        "object": "model",
        "created": int(deployment.created),
        "owned_by": "workbench",
        "max_model_len": deployment.info.context if deployment.info else None,
    }


async def _list_models() -> dict[str, Any]:
    return {"object": "list", "data": [_describe(d) for d in running.deployments() if d.takes_requests]}


async def _get_model(name: str) -> dict[str, Any]:
    return _describe(running.find_exactly(name))


async def _health() -> Response:
    """It needs no key, so it gives counts and no names."""
    states = Counter("idle" if (state := d.state) == "waking" else state for d in running.deployments())
    counts = {state: states[state] for state in ("ready", "idle", "loading", "restarting", "failed")}
    is_ailing = counts["failed"] or counts["restarting"]
    is_down = is_ailing and not (counts["ready"] or counts["idle"])
    status = (
        "ok"
        if not is_ailing
        else "degraded"
        if not is_down
        else "restarting"
        if counts["restarting"]
        else "failed"
    )
    return JSONResponse({"status": status, "models": counts}, 503 if is_down else 200)
