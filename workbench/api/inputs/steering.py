"""A Steering is a vector to add within a model. This module also checks the names of points."""

import re
import reprlib
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from workbench.types.checking import plain
from workbench.types.errors import InputError, suggest
from workbench.types.internals import PATTERN, STREAM_KINDS, Capture, SteeringVector

Vector = NDArray[np.float32]


class Steering:
    """A Steering is a vector that `steer=` adds to a request's hidden states, at one point.

    Multiply it by a number to set its strength. Steerings can be added and subtracted, also those of
    different points. `Model.direction` makes one from examples.

    Example:
        >>> calm = workbench.Steering(vector, at="resid_post.12")
        >>> model.ask("How was your day?", steer=4 * calm)
    """

    __array_ufunc__ = None  # so that a NumPy number times a Steering is a Steering

    def __init__(self, vector: Any, *, at: str, tokens: Literal["all", "reply"] = "all") -> None:
        """Copy a list, an array or a tensor of the model's hidden size.

        `at` is a point such as "resid_post.12". With `tokens="reply"`, the prompt is left as it is.
        """
        if tokens not in ("all", "reply"):
            raise InputError(f'tokens must be "all" or "reply", not {tokens!r}.', option="tokens")
        self._vectors: dict[tuple[str, str], Vector] = {(to_point(at, "at"), tokens): _to_vector(vector)}
        self._strength = 1.0  # only for its label

    @property
    def vector(self) -> Vector:
        """Return the vector, with its strength, as a float32 array that cannot be changed.

        Raises:
            WorkbenchError: It is a sum over several points.
        """
        first, *others = self._vectors.values()
        if others:
            raise InputError(
                "This steering has a vector for each of several points.", "Read those of its terms."
            )
        return first

    def __mul__(self, strength: float) -> "Steering":
        if not isinstance(strength := plain(strength), Real):  # type: ignore[assignment]
            return NotImplemented
        scaled = {place: vector.astype(float) * float(strength) for place, vector in self._vectors.items()}
        return _of(scaled, self._strength * float(strength))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Steering":
        return self * (1 / divisor)

    def __neg__(self) -> "Steering":
        return self * -1

    def __add__(self, other: "Steering") -> "Steering":
        if not isinstance(other, Steering):
            return NotImplemented
        vectors: dict[tuple[str, str], Any] = dict(self._vectors)
        if len(sizes := {len(own) for own in (*vectors.values(), *other._vectors.values())}) > 1:
            raise InputError(f"Steerings of the sizes {min(sizes):,} and {max(sizes):,} cannot be combined.")
        for place, vector in other._vectors.items():
            vectors[place] = vectors.get(place, 0) + vector.astype(float)
        return _of(vectors, 1)

    def __radd__(self, other: int) -> "Steering":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts with 0

    def __sub__(self, other: "Steering") -> "Steering":
        return self + -other

    def __repr__(self) -> str:
        places = ", ".join(
            at + (" of the reply" if tokens == "reply" else "") for at, tokens in self._vectors
        )
        return f"{'' if self._strength == 1 else f'{self._strength:g} * '}<Steering at {places}>"


def _of(vectors: dict[tuple[str, str], Any], strength: float) -> Steering:
    steering = object.__new__(Steering)
    steering._vectors = {place: _to_vector(vector) for place, vector in vectors.items()}
    steering._strength = strength
    return steering


def _to_vector(given: object) -> Vector:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(plain(given), np.float32)
    except (TypeError, ValueError):
        raise InputError(
            f"A steering's vector must hold numbers, not {reprlib.repr(given)}.", option="vector"
        ) from None
    if vector.ndim != 1 or not len(vector):
        raise InputError(
            f"A steering's vector must have one dimension, and this has the shape {vector.shape}.",
            "Take one row, or the mean of the rows.",
            option="vector",
        )
    if not np.isfinite(vector).all():
        raise InputError(
            "A steering's vector has a NaN or an infinite value.",
            "Check it and its strength.",
            option="vector",
        )
    vector.flags.writeable = False
    return vector


def to_point(given: object, option: str, *, may_be_pattern: bool = False) -> str:
    kinds = (*STREAM_KINDS, PATTERN) if may_be_pattern else STREAM_KINDS
    found = re.fullmatch(r"([a-z_]+)\.([0-9]{1,6})", given) if isinstance(given, str) else None
    if not found:
        raise InputError(
            f'{option} must be a point such as "resid_post.12", not {reprlib.repr(given)}.',
            f"The kinds are {', '.join(kinds)}, and layers count from 0.",
            option=option,
        )
    if found[1] not in kinds:
        remedy = "Only capture= reads attention weights." if found[1] == PATTERN else suggest(found[1], kinds)
        raise InputError(f"{option} cannot take the point {given}.", remedy, option=option)
    return f"{found[1]}.{int(found[2])}"


def to_capture(given: object) -> Capture | None:
    if given is None:
        return None
    points = given if isinstance(given, list | tuple) else [given]
    checked = dict.fromkeys(to_point(point, "capture", may_be_pattern=True) for point in points)
    return Capture(tuple(checked)) if checked else None


def to_steering_vectors(given: object) -> tuple[SteeringVector, ...]:
    if given is None:
        return ()
    if not isinstance(given, Steering):
        raise InputError(
            f"steer must be a Steering, not {reprlib.repr(given)}.",
            'Make one with model.direction(), or with workbench.Steering(vector, at="resid_post.12").',
            option="steer",
        )
    return tuple(
        SteeringVector(at, vector.tobytes(), None if tokens == "reply" else 0)
        for (at, tokens), vector in sorted(given._vectors.items(), key=lambda item: item[0])
    )
