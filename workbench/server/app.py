"""The application: its routes, behind its guards."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from workbench.server import anthropic, completions, metrics, pooling, responses, status, tokens
from workbench.server.errors import install_handlers
from workbench.server.gate import MAX_BODY_BYTES, Gate
from workbench.server.response_store import ResponseStore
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
    for module in (completions, responses, anthropic, pooling, tokens, metrics, status):
        app.include_router(module.router)
    gate = Gate(app, api_key, traffic)
    # Outside the gate, since a browser's preflight carries no key.
    return CORSMiddleware(gate, origins, allow_methods=["*"], allow_headers=["*"]) if origins else gate
