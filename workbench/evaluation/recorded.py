"""Run recorded calls as a table's rows, so that they are batched, retried and stored as those are."""

from collections.abc import Mapping

import pandas as pd
from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.reply import Reply
from workbench.api.tasks.table import keys
from workbench.api.tasks.table.prompts import Prompts
from workbench.api.tasks.table.row_result import RowResult
from workbench.api.tasks.table.task import RowRequests, Task
from workbench.render.reply import reply_text
from workbench.server.serving import recorded_calls
from workbench.server.traffic.translation import translate
from workbench.types.checking import refuse_unknown
from workbench.types.requests import Message, Request, new_request_id

_EXCERPT_CHARS = 200


class RecordedPrompts(Prompts):
    """Each of these rows is a whole request, made greedy. Its one message is that request's key."""

    def __init__(self, source: object, reference: Deployment) -> None:
        entries, hosts = recorded_calls(source)
        translation = translate(entries, reference, hosts)
        self.note = translation.note
        self._requests = [_greedy(first) for _, (first, *_) in translation.calls if first.task == "generate"]
        self._keys = list(map(keys.request_key, self._requests))
        self.by_key = dict(zip(self._keys, self._requests, strict=True))
        super().__init__(
            pd.Series(self._keys, [entry.id or entry.place for entry, _ in translation.calls]), "{item}", {}
        )

    def excerpt(self, row: int) -> str:
        request = self._requests[row]
        return (request.messages[-1].text if request.is_chat else str(request.prompt))[:_EXCERPT_CHARS]


class RecordedTask(Task):
    """This Task sends each row's own request. A reply's tool calls are part of its text."""

    def __init__(
        self, deployment: Deployment, options: Mapping[str, object], prompts: RecordedPrompts
    ) -> None:
        refuse_unknown(options, ("max_tokens", "steer", "checkpoint", "concurrency"), " for recorded calls")
        super().__init__(deployment, options)
        self._by_key = prompts.by_key

    def request_of(self, messages: list[Message], cell_spans: object, row_key: str, origin: str) -> Request:
        own = self._by_key[messages[0].content]
        limit = min(own.sampling.max_tokens or self.max_tokens, self.max_tokens)
        sampling = replace(own.sampling, max_tokens=limit, min_tokens=min(own.sampling.min_tokens, limit))
        shared = {"priority": self.request.priority, "steering": self.request.steering}
        return replace(own, id=new_request_id(), origin=origin, sampling=sampling, **shared)

    def requests_for(self, request: Request) -> RowRequests:
        [events] = yield [request]
        reply = Reply(events)
        return RowResult(
            reply_text(reply._rounds),
            reply.finish_reason,
            num_tokens=reply.usage.completion_tokens or self.max_tokens,
            prompt_tokens=reply.usage.prompt_tokens,
            token_ids=reply.token_ids if self.keeps_token_ids else None,
        )


def _greedy(request: Request) -> Request:
    drawing = dict.fromkeys(("seed", "top_p", "top_k", "min_p", "logprobs"))
    return replace(
        request, sampling=replace(request.sampling, temperature=0, **drawing), echo=False, generate=True
    )
