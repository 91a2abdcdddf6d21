"""Stream is a reply that is still being generated."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Self

from workbench.api import waiting
from workbench.api.deployment import Deployment
from workbench.api.reply import Reply
from workbench.engines.stream import EventStream
from workbench.types.errors import UnavailableError, WorkbenchError
from workbench.types.events import Delta, Event, Failed, Finished, Round

__all__ = ["EventStream", "Stream", "raise_if_failed", "raise_unless_finished"]


class Stream:
    """A Stream yields the pieces of a reply's text, by `for` or `async for`. `Model.stream` returns one.

    The request runs whether or not anyone reads it. Leaving a loop early cancels it, and so do an interrupt
    and the end of a `with` or `async with` block. If the request fails, iterating raises its WorkbenchError.
    `await stream` gives its `reply` without blocking the event loop.
    """

    def __init__(
        self,
        events: EventStream,
        parse: Callable[[str], Any] | None = None,
        deployment: Deployment | None = None,
        prefill: Round | None = None,
    ) -> None:
        self._deployment, self._events, self._parse, self._prefill = deployment, events, parse, prefill
        # A refusal is raised here, before any streaming.
        raise_if_failed(waiting.read(deployment, events, 0)[0])

    def cancel(self) -> None:
        """End the request now. `reply` keeps what was generated so far."""
        self._events.cancel()

    @property
    def reply(self) -> Reply:
        """Wait until the request ends.

        Returns:
            The whole `Reply`. After a cancellation, it has the partial text and the finish reason
            "cancelled".

        Raises:
            WorkbenchError: The request failed.
        """
        for _ in self:
            pass
        return Reply(self._events.read(0), self._parse, self._prefill)

    def __iter__(self) -> Iterator[str]:
        try:
            position = 0
            self._check_can_wait()
            while events := waiting.read(self._deployment, self._events, position):
                position += len(events)
                yield from _pieces(events)
                self._check_can_wait()
        except BaseException as error:
            self._cancel_if_left(error)
            raise

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            position = 0
            self._check_can_wait()
            while events := await waiting.read_async(self._deployment, self._events, position):
                position += len(events)
                for piece in _pieces(events):
                    yield piece
                self._check_can_wait()
        except BaseException as error:
            self._cancel_if_left(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._reply_async().__await__()

    def __repr__(self) -> str:
        return f"<Stream: {'ended' if self._events.ended else 'running'}>"

    async def _reply_async(self) -> Reply:
        async for _ in self:
            pass
        return self.reply

    def _check_can_wait(self) -> None:
        if self._deployment and not self._events.ended:
            self._deployment.check_can_wait()

    def _cancel_if_left(self, error: BaseException) -> None:
        if not isinstance(error, WorkbenchError):  # after a refused wait, the reply can be read later
            self.cancel()


def _pieces(events: list[Event]) -> Iterator[str]:
    for event in events:
        raise_if_failed(event)
        if isinstance(event, Delta) and event.text:
            yield event.text


def raise_unless_finished(event: Event) -> None:
    raise_if_failed(event)
    if isinstance(event, Finished) and event.reason == "cancelled":
        raise UnavailableError("The request was cancelled.")


def raise_if_failed(event: Event) -> None:
    if isinstance(event, Failed):
        raise event.failure.error()
