"""A workload gives the calls that a run sends."""

import random
from collections.abc import Iterator
from typing import Protocol
from uuid import uuid4

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.server.traffic.reading import Entry
from workbench.server.traffic.translation import translate
from workbench.types.requests import AnyRequest, new_request_id

Call = list[AnyRequest]  # one for each choice

_WORDS = "time year way day thing world life hand part child eye place work week case point home water room"
_DEFAULT_LENGTH = 64


class Workload(Protocol):
    """A Workload makes calls for one model."""

    notes: list[str]
    size: int | None  # how many different calls it has, if they are limited

    def calls(self, deployment: Deployment, count: int) -> Iterator[Call]:
        """Yield calls that find nothing of an earlier run in the prefix cache."""


class RandomWords:
    """This workload has greedy requests of random words, which share only the chat template."""

    size: int | None = None

    def __init__(self, prompt_words: int | None, max_tokens: int | None) -> None:
        self.notes: list[str] = []
        self._prompt_words, self._max_tokens = prompt_words or _DEFAULT_LENGTH, max_tokens or _DEFAULT_LENGTH

    def calls(self, deployment: Deployment, count: int) -> Iterator[Call]:
        settings = {"max_tokens": self._max_tokens, "temperature": 0}
        if deployment.info and "ignore_eos" not in deployment.info.unsupported:
            settings["ignore_eos"] = True
        prepare, salt = prepare_chat if deployment.can_chat else prepare_completion, uuid4().hex
        rng = random.Random()  # unseeded, for servers whose cache takes no salt
        for _ in range(count):
            words = " ".join(rng.choices(_WORDS.split(), k=self._prompt_words))
            prepared = prepare(f"{words}. Make a long story of that.", settings, origin="bench")
            yield [replace(prepared.request, cache_salt=salt)]


class RecordedCalls:
    """This workload has the recorded calls that suit a model, in their order."""

    def __init__(
        self, entries: list[Entry], deployment: Deployment, hosts: tuple[str, ...], max_tokens: int | None
    ) -> None:
        translation = translate(entries, deployment, hosts)
        self._calls, self._max_tokens = [requests for _, requests in translation.calls], max_tokens
        self.size: int | None = len(self._calls)
        self.notes = list(filter(None, [translation.note]))
        if (info := deployment.info) and info.task == "generate" and "cache_salt" in info.unsupported:
            self.notes.append(
                f"The prefix cache of {deployment.name} cannot be cleared, "
                f"so later runs may look faster than they are."
            )

    def calls(self, deployment: Deployment, count: int) -> Iterator[Call]:
        for start in range(0, count, len(self._calls)):
            salt = uuid4().hex  # a repeated call must not find itself in the cache either
            for requests in self._calls[: count - start]:
                yield [self._copy(request, salt) for request in requests]

    def _copy(self, request: AnyRequest, salt: str) -> AnyRequest:
        sampling = request.sampling
        if self._max_tokens and request.task == "generate":
            sampling = replace(
                sampling, max_tokens=self._max_tokens, min_tokens=min(sampling.min_tokens, self._max_tokens)
            )
        salt += request.cache_salt or ""
        return replace(request, id=new_request_id(), origin="bench", sampling=sampling, cache_salt=salt)
