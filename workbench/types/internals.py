"""These records ask an engine to read or change what a model computes. They are data, never code.

A point is a place in a layer, such as "resid_post.12".
"""

from msgspec import Struct

from workbench.types.generation import Generation

STREAM_KINDS = ("resid_pre", "attn_out", "mlp_out", "resid_post")  # each has a hidden state for each token
PATTERN = "pattern"  # attention weights
# Only Workbench itself asks for these two.
LENS = (
    "lens"  # the likeliest tokens after a layer: their ids, their probabilities, and that of the next token
)
LOGITS = "logits"  # it has no layer, and needs a request that scores those positions
LENS_TOKENS = 5
MAX_CAPTURE_BYTES = 2**30  # of one request


def split_point(point: str) -> tuple[str, int]:
    kind, _, layer = point.partition(".")
    return kind, int(layer or 0)


class Capture(Struct, frozen=True):
    """A Capture asks for the values at some points, for each token from `start` on."""

    points: tuple[str, ...]
    start: int = 0  # a negative one counts from the prompt's end
    head: int | None = None  # the only one whose pattern is wanted


class SteeringVector(Struct, frozen=True):
    """A SteeringVector is added at one point, to each token from `start` on."""

    point: str
    values: bytes  # float32
    start: int | None = 0  # None stands for the reply's first token


class Adapter(Struct, frozen=True, kw_only=True):
    """An Adapter names a LoRA that is applied unmerged. An engine loads it when a request first names it."""

    name: str
    file: str  # a private copy of its safetensors file, which is deleted when it is stopped
    alpha: float
    alpha_pattern: tuple[tuple[str, float], ...] = ()  # other alphas, by a pattern of the module's name
    uses_rslora: bool = False
    # These three were saved with it, if at all.
    template: str | None = None
    end_token: str | None = None
    generation: Generation | None = None


class Internals(Struct, frozen=True, kw_only=True):
    """Internals says where a loaded model can be read and steered."""

    num_layers: int
    hidden_size: int
    num_heads: int
    points: frozenset[str]
