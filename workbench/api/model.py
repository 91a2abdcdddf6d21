"""The handle to a launched model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack

from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import ChatOptions, ConstraintOptions, MapArguments
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.records import frames
from workbench.api.records.report import Report
from workbench.api.reply import Reply
from workbench.api.stream import Stream
from workbench.api.tasks import pooling
from workbench.api.tasks.scoring import score
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.render import cards
from workbench.render.page import Bundle
from workbench.types.checking import refuse_unknown

if TYPE_CHECKING:
    import pandas as pd

    from workbench.api.tasks.table.job import MapJob

Prompt = str | Reply | Sequence[Any]
Table: TypeAlias = "pd.DataFrame | pd.Series[Any] | Sequence[Any]"


class Model:
    """A launched model. Any thread may use it, and requests made at the same time are batched."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._last_map: MapJob | None = None

    @property
    def name(self) -> str:
        return self._deployment.name

    @property
    def status(self) -> Literal["loading", "ready", "failed", "stopped"]:
        """A model that is being restarted is "loading". One that `idle` has unloaded is "ready".

        An attached one is "failed" for as long as its server cannot be reached.
        """
        return self._deployment.status

    @property
    def pid(self) -> int | None:
        """The process that holds the weights, or its ancestor. None if attached, unloaded or in replicas."""
        return self._deployment.pid

    @property
    def last_map(self) -> "MapJob | None":
        """The latest job of `map` or `start_map`. After an interrupt, its `frame` has the finished rows."""
        return self._last_map

    def ask(self, prompt: Prompt, *, system: str | None = None, **options: Unpack[ChatOptions]) -> Reply:
        """Answer a text or a list of messages, through the model's chat template.

        Sampling: max_tokens, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, logit_bias, seed, stop, logprobs, ignore_eos. Defaults are the model's own.
        The answer's shape: schema, choices, regex.
        Tools: tools, tool_choice, parallel_tool_calls, run_tools, max_rounds.
        Reasoning: reasoning_effort, chat_template_kwargs.
        For a vision model: images and videos, each a PIL image, an array, a path, a URL, bytes, or a list.
        """
        self._deployment.check_can_wait()
        tool_loop = ToolLoop(self._deployment, prepare_chat(prompt, options, system=system, origin="python"))
        tool_loop.run()
        return tool_loop.stream().reply

    def stream(self, prompt: Prompt, *, system: str | None = None, **options: Unpack[ChatOptions]) -> Stream:
        """Like `ask`, but returns as soon as the request is accepted. Tools run on a thread."""
        tool_loop = ToolLoop(self._deployment, prepare_chat(prompt, options, system=system, origin="python"))
        tool_loop.run_in_background()
        return tool_loop.stream()

    def complete(
        self,
        prompt: str | Reply | Sequence[int],
        *,
        suffix: str | None = None,
        **options: Unpack[ConstraintOptions],
    ) -> Reply:
        """Continue a text or a list of token ids, with no chat template.

        With `suffix`, it fills the gap before that. Takes `ask`'s options for sampling and shape.
        """
        self._deployment.check_can_wait()
        prepared = prepare_completion(prompt, {**options, "suffix": suffix}, origin="python")
        return ToolLoop(self._deployment, prepared).stream().reply

    def score(
        self, texts: str | Sequence[str], prompt: Prompt | None = None, **unknown: object
    ) -> "pd.DataFrame":
        """How likely each text is, after a prompt or a list of messages: a row with text, logprob,
        num_tokens, perplexity and tokens. With nothing before it, a first token cannot be scored."""
        refuse_unknown(unknown, ["texts", "prompt"])
        return score(self._deployment, texts, prompt)

    def embed(
        self,
        texts: "str | Sequence[str] | pd.Series[str]",
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        **unknown: object,
    ) -> pooling.Rows:
        """An embedding model's vectors: a float32 array with a row for each text, or one text's vector.

        A text that is too long is refused, unless `truncate` is set. `prompt_name` puts one of the model's
        own prompts, such as "query", before each. `dimensions` cuts the vectors, if it was trained for that.
        """
        options = {"truncate": truncate, "prompt_name": prompt_name, "dimensions": dimensions}
        return pooling.embed(self._deployment, texts, options | unknown)

    def rerank(
        self,
        query: str,
        documents: "Sequence[str] | pd.Series[str]",
        *,
        top_n: int | None = None,
        truncate: bool = False,
        **unknown: object,
    ) -> "pd.DataFrame":
        """A reranking model's `score` for each `document`, best first, on the documents' own index.

        A document that is too long beside the query is refused, unless `truncate` is set.
        """
        return pooling.rerank(
            self._deployment, query, documents, {"top_n": top_n, "truncate": truncate} | unknown
        )

    def map(self, data: Table, template: str, **options: Unpack[MapArguments]) -> "pd.DataFrame":
        """Answer the template for each row, with {column} filled in, or {item} for a Series or a list.

        The result is on the data's index: `answer` or the schema's fields, then `error` and `finish_reason`.
        Options: system, choices, probabilities, schema, regex, checkpoint, concurrency, and `ask`'s for
        sampling and reasoning. By default, temperature is 0 and max_tokens is 512.
        `images` and `videos` name columns of paths; a column of PIL images needs no naming.
        """
        self._deployment.check_can_wait()
        return self._start_map(data, template, options)._finish_in_view()

    def start_map(self, data: Table, template: str, **options: Unpack[MapArguments]) -> "MapJob":
        """Like `map`, but returns at once, with a job that runs in the background."""
        return self._start_map(data, template, options)

    def paused(self) -> AbstractContextManager[None]:
        """For a model that was launched from an object: a block in which that is yours, to train or to run.

        The KV memory is freed, and requests wait until the block ends.
        """
        return self._deployment.paused()

    def requests(self, *, texts: bool = False, **unknown: object) -> "pd.DataFrame":
        """A row for each recent request, from any cell, panel or client.

        `texts` adds the prompt after its template, and the output before any parsing.
        """
        refuse_unknown(unknown, ["texts"])
        telemetry = self._deployment.telemetry
        return frames.requests_frame(telemetry.snapshot().requests, telemetry.traces() if texts else None)

    def steps(self) -> "pd.DataFrame":
        """A row for each recent forward pass."""
        if not self._deployment.has_steps:
            warnings.warn(f"{self.name} runs in a server that shows no steps.", stacklevel=2)
        return frames.steps_frame(self._deployment.telemetry.snapshot().steps)

    def report(self) -> Report:
        """Plotly figures of the recent requests and steps. It holds no prompt and no reply."""
        return Report(self._deployment)

    def logs(self) -> str:
        """The latest lines of the engine's log. They outlive a crash or a stop."""
        return "\n".join(self._deployment.telemetry.snapshot(last=0).log)

    def stop(self) -> None:
        """End open requests with an error, and free the model's memory. An attached server runs on."""
        self._deployment.stop()

    def _start_map(
        self,
        data: object,
        template: object,
        options: Mapping[str, object],
        look_up: Callable[[str], str | None] = lambda _: None,
    ) -> "MapJob":
        from workbench.api.tasks.table.job import MapJob

        job = MapJob(self._deployment, data, template, options, earlier=self._last_map, look_up=look_up)
        self._last_map = job
        return job

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.status}>"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return model_card(self._deployment)


def model_card(deployment: Deployment) -> Bundle:
    info, state = deployment.info, deployment.shown_state
    problems = list(filter(None, [deployment.problem]))
    if deployment.status != "ready" or info is None:
        return cards.card(deployment.name, state, {}, problems)
    facts = cards.engine_facts(info)
    if info.tokens_per_s:
        facts["Speed"] = f"{info.tokens_per_s:.0f} tokens/s for one request"
    facts["Runs"] = deployment.place
    return cards.card(deployment.name, state, facts, [*problems, *info.notes])
