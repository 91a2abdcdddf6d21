"""Assemble the ASGI application from its routes and its middleware."""

from collections.abc import Callable
from concurrent.futures import Executor

from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from workbench.server import metrics, rerank, status, tokens
from workbench.server.anthropic import messages
from workbench.server.http.auth import MAX_BODY_BYTES, AuthMiddleware
from workbench.server.http.errors import install_handlers
from workbench.server.http.hosts import TrustedHosts
from workbench.server.http.paths import PathMiddleware
from workbench.server.http.tracker import RequestTracker
from workbench.server.openai import completions, pooling, responses
from workbench.server.openai.response_store import ResponseStore
from workbench.server.settings import Settings
from workbench.server.traffic.call import Call
from workbench.server.traffic.middleware import RecordingMiddleware

ROUTERS = [
    module.router for module in (completions, responses, messages, pooling, rerank, tokens, metrics, status)
]


def make_app(
    settings: Settings,
    tracker: RequestTracker,
    fetching_threads: Executor,
    log_once: Callable[[str], None],
    on_call: Callable[[Call], None],
) -> ASGIApp:
    app = FastAPI(
        title="Workbench",
        docs_url=None,  # these pages load scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.tracker, app.state.responses = tracker, ResponseStore()
    app.state.media_hosts, app.state.fetching_threads = settings.media_hosts, fetching_threads
    app.state.log_once = log_once
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)  # if it states no length
    install_handlers(app)
    for router in ROUTERS:
        app.include_router(router)
    routes = [route for router in ROUTERS for route in router.routes]
    origins = settings.origins
    checked = AuthMiddleware(app, settings.api_key, TrustedHosts(settings.host, origins), tracker)
    guarded = PathMiddleware(RecordingMiddleware(checked, on_call), routes)
    # Outside the key check, since a browser's preflight carries no key.
    return CORSMiddleware(guarded, origins, allow_methods=["*"], allow_headers=["*"]) if origins else guarded
