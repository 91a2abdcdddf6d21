"""Send a recorded call to the endpoint again."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx
from pydantic import AliasChoices

from workbench.api import running
from workbench.server.http.errors import error_for
from workbench.server.openai.formats import Json
from workbench.server.traffic.translation import ROUTES
from workbench.types.checking import describe, plain, refuse_unknown
from workbench.types.errors import InputError, UnavailableError, UnknownModelError, innermost
from workbench.types.options import Sampling

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def changed_body(route: str, body: object, changes: Mapping[str, object]) -> Json:
    """Return a body with these fields changed, and without those that are None. It asks for no stream."""
    if not isinstance(body, dict):
        raise InputError("The body of that call was not a JSON object, so it cannot be sent again.")
    if route in ROUTES:  # the endpoint would pass over a mistyped field
        refuse_unknown(changes, dict.fromkeys([*body, *_fields_of(route)]), f" in a call to {route}")
    dropped = {"stream", "stream_options", *(_LIMITS if changes.keys() & _LIMITS else ()), *changes}
    given = {name: plain(value) for name, value in changes.items() if value is not None and name != "stream"}
    return {name: value for name, value in body.items() if name not in dropped} | given


def send(root: str, api_key: str | None, route: str, body: Json) -> Json:
    """Post a body, and return the response. An interrupt hangs up, which cancels it."""
    with suppress(UnknownModelError):
        running.find_exactly(str(body.get("model"))).check_can_wait()
    try:
        content = json.dumps(body)
    except (TypeError, ValueError) as error:
        raise InputError(f"A change is no JSON value ({error}).") from None
    headers = {"Content-Type": "application/json"} | ({"X-Api-Key": api_key} if api_key else {})
    try:
        response = httpx.post(root + route, content=content, headers=headers, timeout=None, trust_env=False)
    except httpx.TransportError as error:
        raise UnavailableError(
            "The endpoint does not answer.", "Start it with %llm serve.", detail=innermost(error)
        ) from None
    answer: Json = response.json()
    if response.is_error:
        raise error_for(response.status_code, answer["error"]["message"])
    return answer


def _fields_of(route: str) -> list[str]:
    task, body_type = ROUTES[route]
    names: list[Any] = [*describe(Sampling), "chat_template_kwargs"] if task == "generate" else []
    for name, field in body_type.model_fields.items():
        names += (
            field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
        )
    return names
