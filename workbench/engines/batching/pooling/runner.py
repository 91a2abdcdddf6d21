"""What the batching engine needs of an embedding or reranking model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from workbench.types.errors import Failure
from workbench.types.records import EngineInfo


class PoolingInput(NamedTuple):
    token_ids: Sequence[int]
    type_ids: Sequence[int] | None  # tell a query from its document
    num_unpooled: int = 0  # leading tokens, which are a prompt
    dimensions: int | None = None


@runtime_checkable
class PoolingRunner(Protocol):
    """Run and closed on one thread, while others tokenize."""

    info: EngineInfo

    def tokenize(
        self, texts: list[str], query: str | None, prompt: str, *, truncate: bool
    ) -> list[PoolingInput]:
        """The prompt goes before the query, if there is one, and else before each text."""

    def pool(self, texts: list[PoolingInput]) -> list[bytes | Failure]:
        """Each text's row of float32, or why it alone failed."""

    def close(self) -> None: ...
