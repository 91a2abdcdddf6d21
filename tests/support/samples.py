"""Several tests use these tools and schemas, in their own process and in kernels."""

from typing import Literal

import pydantic


class Part(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, le=9)
    colour: Literal["red", "grün"]


class Order(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^[A-C]{2}\d$")
    parts: list[Part] = pydantic.Field(min_length=1, max_length=2)
    urgent: bool | None


def weather(city: str, days: int = 1) -> dict:
    """The forecast for a city.

    Args:
        city: Its English name.
    """
    if city == "Atlantis":
        raise LookupError("It has sunk")
    return {"city": city, "degrees": [-4] * days}
