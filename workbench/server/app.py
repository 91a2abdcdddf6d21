"""The application: its routes, behind its guards."""

from collections import Counter
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.server import anthropic, completions, metrics, pooling, responses, tokens
from workbench.server.errors import install_handlers
from workbench.server.gate import MAX_BODY_BYTES, Gate
from workbench.server.response_store import ResponseStore
from workbench.server.shapes import Json
from workbench.server.traffic import Traffic


def make_app(
    api_key: str | None, origins: tuple[str, ...], media_hosts: tuple[str, ...], traffic: Traffic
) -> ASGIApp:
    app = FastAPI(
        title="Workbench",
        docs_url=None,  # these pages load scripts from a CDN
        redoc_url=None,
        max_body_size=MAX_BODY_BYTES,  # for bodies that state no length
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.traffic, app.state.responses = traffic, ResponseStore()
    app.state.media_hosts = media_hosts
    install_handlers(app)
    for module in (completions, responses, anthropic, pooling, tokens, metrics):
        app.include_router(module.router)
    app.get("/v1/models")(_list_models)
    app.get("/v1/models/{name:path}")(_get_model)
    app.get("/health")(_health)
    gate = Gate(app, api_key, traffic)
    # Outside the gate, since a browser's preflight carries no key.
    return CORSMiddleware(gate, origins, allow_methods=["*"], allow_headers=["*"]) if origins else gate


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
