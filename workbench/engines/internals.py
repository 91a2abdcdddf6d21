"""Check what a request asks of a model's inside, before any work."""

from workbench.types.errors import InputError
from workbench.types.internals import (
    LENS,
    LENS_TOKENS,
    LOGITS,
    MAX_CAPTURE_BYTES,
    PATTERN,
    STREAM_KINDS,
    Capture,
    Internals,
    split_point,
)
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest
from workbench.types.units import format_bytes


def internals_of(info: EngineInfo, option: str) -> Internals:
    """Return where a model can be read and steered. Raise InputError, for `option`, if it cannot."""
    if info.internals:
        return info.internals
    if info.engine != "transformers" or info.task != "generate":
        what = info.engine if info.task == "generate" else "an embedding or reranking model"
        raise InputError(
            f"{option} needs a model that writes text, on the transformers engine, and this is {what}.",
            "Launch such a model with --engine transformers.",
            option=option,
        )
    raise InputError(
        f"{option} cannot reach this model's layers: they are of an unknown kind, "
        f"or run under code of yours.",
        "Remove any hooks. The model's card says how it runs.",
        option=option,
    )


def check_interventions(request: AnyRequest, info: EngineInfo) -> None:
    if request.adapter:
        internals_of(info, "with_adapter")
    for vector in request.steering:
        check_point(vector.point, internals := internals_of(info, "steer"), "steer")
        if (size := len(vector.values) // 4) != internals.hidden_size:
            raise InputError(
                f"steer has a vector of size {size:,}, "
                f"and this model's hidden size is {internals.hidden_size:,}.",
                "Make it with this model's direction().",
                option="steer",
            )
    for point in request.capture.points if request.capture else ():
        if not (point == LOGITS and "steps" in info.capabilities):
            check_point(point, internals_of(info, "capture"), "capture")
        if request.media and point.startswith(PATTERN):
            raise InputError("An attention pattern cannot be captured beside images.", option="capture")


def check_point(point: str, internals: Internals, option: str) -> None:
    if point in internals.points:
        return
    kind, layer = split_point(point)
    if layer >= internals.num_layers:
        cause = f"{option} names {point}, and this model's layers run from 0 to {internals.num_layers - 1}."
        raise InputError(cause, option=option)
    others = [own for own in (*STREAM_KINDS, PATTERN) if f"{own}.{layer}" in internals.points]
    raise InputError(
        f"{option} names {point}, and that layer has no {kind} that can be reached.",
        f"It has: {', '.join(others)}.",
        option=option,
    )


def check_capture_size(capture: Capture, internals: Internals, num_tokens: int) -> None:
    """Refuse a capture that could exceed its limit over this many tokens."""
    num_heads = internals.num_heads if capture.head is None else 1
    widths = {PATTERN: num_heads * num_tokens, LENS: 2 * LENS_TOKENS + 1}
    num_bytes = (
        4
        * num_tokens
        * sum(widths.get(split_point(point)[0], internals.hidden_size) for point in capture.points)
    )
    if num_bytes > MAX_CAPTURE_BYTES:
        raise InputError(
            f"The capture could take {format_bytes(num_bytes)} for {num_tokens:,} tokens, "
            f"and the most is {format_bytes(MAX_CAPTURE_BYTES)}.",
            "Name fewer points, shorten the prompt, or set a lower max_tokens.",
            option="capture",
        )
