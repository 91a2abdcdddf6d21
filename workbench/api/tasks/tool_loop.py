"""A ToolLoop produces one reply: by a single request, or with `run_tools` by a request for each round."""

import threading
import time

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import PreparedRequest
from workbench.api.stream import Stream
from workbench.engines.stream import EventStream
from workbench.types.errors import Failure, WorkbenchError
from workbench.types.events import Accepted, Delta, Event, Failed, Finished, ToolResult, Usage, rounds_of
from workbench.types.requests import Message, new_request_id


class ToolLoop:
    """A ToolLoop submits a request, runs the tools that it calls, and resubmits until the model answers.

    `events` covers all rounds. Functions run on whichever thread calls `advance`, so that in a cell they
    print there and can be interrupted.
    """

    def __init__(self, deployment: Deployment, prepared: PreparedRequest) -> None:
        self.prepared, self._deployment, self._request = prepared, deployment, prepared.request
        self._started, self._num_rounds, self._num_tokens = time.time(), 0, 0
        self._round = self.events = deployment.submit(prepared.request)
        if prepared.functions:
            self.events = EventStream(self._cancel)
            self._follow()

    @property
    def is_due(self) -> bool:
        """Return whether a round has ended with calls that wait for `advance`."""
        return self._round.ended and not self.events.ended

    def stream(self) -> Stream:
        return Stream(self.events, self.prepared.parse, self._deployment.check_can_wait)

    def run_in_background(self) -> None:
        if self.prepared.functions:
            threading.Thread(target=self.run, name="workbench-tools", daemon=True).start()

    def run(self) -> None:
        """Drive the loop to its end on this thread. An interrupt cancels it."""
        try:
            while not self.events.ended:
                self._round.wait()
                if self.is_due:
                    self.advance()
        except BaseException:
            self.events.cancel()
            raise

    def advance(self) -> None:
        """Run the calls of the round that has ended, and submit the next round."""
        [round_] = rounds_of(self._round.read(0))
        request = self._request
        assert request.is_chat
        if self.events.ended:  # the round's end had not been passed on yet
            return
        messages = [
            Message("assistant", round_.text, tool_calls=tuple(round_.calls), reasoning=round_.reasoning)
        ]
        for call in round_.calls:
            function = self.prepared.functions.get(call.name)  # a server may name any
            if self.events.ended:
                return
            result = (
                function.run(call) if function else ToolResult(call.id, "No such function.", is_error=True)
            )
            self.events.put(result)
            messages.append(Message("tool", result.content, name=call.name, tool_call_id=call.id))
        # A call that stayed required would leave the model no way to answer.
        self._request = replace(
            request,
            id=new_request_id(),
            messages=[*request.messages, *messages],
            tool_choice="auto",
            tool_name=None,
        )
        self._num_rounds += 1
        try:
            self._round = self._deployment.submit(self._request)
        except WorkbenchError as error:
            self.events.put(Failed(Failure.of(error)))
            return
        self._follow()
        if self.events.cancelled:
            self._round.cancel()

    def _follow(self) -> None:
        """Relay the current round's events to `events`, so that all rounds read as one request."""
        offset_s = time.time() - self._started

        def relay(event: Event) -> None:
            if isinstance(event, Finished):
                self._num_tokens += event.usage.completion_tokens or 0
                if event.reason != "tool_calls" or self._num_rounds == self.prepared.max_rounds:
                    total = None if event.usage.completion_tokens is None else self._num_tokens
                    self.events.put(replace(event, usage=replace(event.usage, completion_tokens=total)))
            elif isinstance(event, Delta):
                self.events.put(replace(event, elapsed_s=offset_s + event.elapsed_s))
            elif not (isinstance(event, Accepted) and self._num_rounds):
                self.events.put(event)

        self._round.listen(relay)

    def _cancel(self) -> None:
        self._round.cancel()
        self.events.put(Finished("cancelled", Usage()))
