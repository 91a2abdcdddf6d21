"""The token inspector's branches are replies that diverge where the user picks another token."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.tasks.scoring import perplexity, scoring_requests, steering_after, tokenize
from workbench.engines.stream import EventStream
from workbench.types.errors import InputError, WorkbenchError, innermost
from workbench.types.events import Delta, Echo, Event, Failed, Finished, Token, Usage
from workbench.types.options import Sampling
from workbench.types.requests import CompletionRequest, Request

ORIGIN = "inspect"


@dataclass(eq=False)
class Branch:
    """A Branch is one token sequence in the inspector. It grows in the background, and only by appending."""

    deployment: Deployment
    sampling: Sampling
    prefix: Request | None  # the prompt that its tokens follow
    parent: "Branch | None" = None
    fork: int | None = None  # the position of the token that the user picked
    tokens: list[Token] = field(default_factory=list)
    ending: str = ""  # a finish reason, or "error"
    error: str = ""
    usage: Usage = field(default_factory=Usage)
    _stream: EventStream | None = None
    _is_cancelled: bool = False

    @classmethod
    def generating(cls, deployment: Deployment, request: Request) -> "Branch":
        """Start a branch that generates the reply to `request`."""
        branch = cls(deployment, request.sampling, request)
        branch._grow(lambda: (request, 0))
        return branch

    @classmethod
    def scoring(cls, deployment: Deployment, request: Request, text: str) -> "Branch":
        """Start a branch that scores `text` as if it were the reply to `request`."""
        branch = cls(deployment, request.sampling, None)

        def prepare() -> tuple[Request, int]:
            count = request.sampling.num_alternatives or 0
            [(scoring, start)] = scoring_requests(deployment, [text], request, count)
            branch.prefix = CompletionRequest(
                prompt=scoring.prompt[:start], media_chat=scoring.media_chat, steering=scoring.steering
            )
            return scoring, start

        branch._grow(prepare)
        return branch

    @property
    def text(self) -> str:
        return b"".join(token.utf8 for token in self.tokens if not token.is_end).decode(errors="replace")

    @property
    def perplexity(self) -> float:
        return perplexity([token.logprob for token in self.tokens if token.logprob is not None])

    def with_alternative(self, position: int, rank: int) -> list[Token]:
        """Return the tokens before `position`, followed by alternative number `rank` for that position."""
        if not (0 <= position < len(self.tokens) and 0 <= rank < len(self.tokens[position].alternatives)):
            raise InputError("That token has no such alternative.")
        others = self.tokens[position].alternatives
        return [*self.tokens[:position], replace(others[rank], alternatives=others)]

    def branch_off(self, start: list[Token]) -> "Branch":
        """Start a child branch that continues from the tokens `start`."""
        child = Branch(self.deployment, self.sampling, self.prefix, self, len(start) - 1, list(start))
        if start[-1].is_end and not self.sampling.ignore_eos:
            child.ending = "stop"
        else:
            child._grow(lambda: (child._continuation(), 0))
        return child

    def wait(self) -> None:
        """Wait until the branch has ended. A paused model may never end it, so then return at once."""
        while not self.ending and self.deployment.shown_state != "paused":
            time.sleep(0.02)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream:
            self._stream.cancel()

    def _continuation(self) -> CompletionRequest:
        """Build the request that continues this branch.

        It keeps the exact token ids, so that the KV cache is reused. Tokens that a server gave without ids
        are tokenized again.
        """
        assert self.prefix
        known = [token.id for token in self.tokens]
        count = known.index(None) if None in known else len(known)
        rest = b"".join(token.utf8 for token in self.tokens[count:]).decode(errors="replace")
        requests = [
            self.prefix,
            *([CompletionRequest(prompt=rest, add_special_tokens=False)] if rest else []),
        ]
        head, *tails = tokenize(self.deployment, requests)
        token_ids = [*head, *(token_id or 0 for token_id in known[:count]), *(tails[0] if tails else ())]
        return CompletionRequest(
            prompt=token_ids,
            sampling=self.sampling,
            media_chat=self.prefix.media_chat,
            steering=steering_after(self.prefix, len(head)),
        )

    def _grow(self, prepare: Callable[[], tuple[Request, int]]) -> None:
        """Run a request on a thread. `prepare` returns it, and how many echoed tokens to skip."""

        def run() -> None:
            try:
                request, start = prepare()
                self._stream = stream = self.deployment.submit(replace(request, origin=ORIGIN))
            except Exception as error:  # the branch must end, whatever went wrong
                self.error = (
                    str(error) if isinstance(error, WorkbenchError) else f"That failed ({innermost(error)})."
                )
                self.ending = "error"
                return
            stream.listen(lambda event: self._on_event(event, start, is_generated=request.generate))
            if self._is_cancelled:
                stream.cancel()

        # Tokenizing waits for a model that is unloaded.
        threading.Thread(target=run, name="workbench-branch", daemon=True).start()

    def _on_event(self, event: Event, start: int, *, is_generated: bool) -> None:
        if isinstance(event, Echo | Delta):
            self.tokens += event.tokens[start:]
        elif isinstance(event, Finished):
            is_scored = not is_generated and event.reason != "cancelled"
            self.usage, self.ending = event.usage, "scored" if is_scored else event.reason
        elif isinstance(event, Failed):
            self.error, self.ending = event.failure.message, "error"


def token_bytes(tokens: list[Token]) -> list[bytes]:
    return [token.utf8 for token in tokens]
