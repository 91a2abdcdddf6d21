"""Model is the user's handle to a launched or attached model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, overload

from workbench.api.adapter_deployment import AdapterDeployment
from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import ChatOptions, CompletionOptions, MapArguments, PromptOptions
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.inputs.steering import Steering
from workbench.api.model_info import ModelInfo, info_of
from workbench.api.records import frames
from workbench.api.records.report import Report
from workbench.api.reply import Reply
from workbench.api.stream import Stream
from workbench.api.tasks import activations, pooling, tokens
from workbench.api.tasks.batch import batch
from workbench.api.tasks.rollouts import rollouts
from workbench.api.tasks.scoring import score
from workbench.api.tasks.splitting import split
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.render import cards
from workbench.render.page import Bundle
from workbench.types.checking import refuse_unknown
from workbench.types.units import format_bytes

if TYPE_CHECKING:
    import pandas as pd

    from workbench.api.tasks.table.job import MapJob
    from workbench.api.tasks.table.prompts import LookUp

Prompt = str | Reply | Sequence[Any]
Table: TypeAlias = Any  # frames of other libraries share no class
Template = str | Sequence[Any]


class Model:
    """A Model is a running model, as `workbench.launch`, `attach` and `get` return it.

    Any thread may use it, and requests made at the same time are batched. Generate with `ask`, `stream`,
    `batch`, `complete` and `map`; use `score`, `embed` and `rerank` for numbers; look at its work with
    `requests`, `steps`, `report` and `logs`. It runs until `stop` is called or, unless it is kept, until this
    process ends.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._last_map: MapJob | None = None

    @property
    def name(self) -> str:
        """Return the name by which commands and HTTP clients call this model."""
        return self._deployment.name

    @property
    def status(self) -> Literal["loading", "ready", "failed", "stopped"]:
        """Return "loading", "ready", "failed" or "stopped".

        A model that is being restarted is "loading". One that `idle` has unloaded is "ready". A model is also
        "failed" for as long as its server cannot be reached, or its requests get no further.
        """
        return self._deployment.status

    @property
    def info(self) -> ModelInfo:
        """Return what the model is and how it runs, with its commit as `revision`."""
        return info_of(self._deployment)

    @property
    def pid(self) -> int | None:
        """Return the id of the process that holds the weights, or whose descendants do.

        It is None for a model that is attached, unloaded, stopped or run as replicas.
        """
        return self._deployment.pid

    @property
    def last_map(self) -> "MapJob | None":
        """Return the latest job of `map` or `start_map`, or None if there has been none.

        After an interrupt, its `frame` has the finished rows.
        """
        return self._last_map

    def ask(self, prompt: Prompt, *, system: str | None = None, **options: Unpack[ChatOptions]) -> Reply:
        """Generate a reply to a text or a conversation, through the model's chat template.

        All options are keywords. A sampling option that is left out or None takes the model's own default,
        from its generation_config.json. Give at most one of `schema`, `choices` and `regex`.

        Args:
            prompt: The user's message as a text, or a list of messages in OpenAI's form and earlier `Reply`s.
            system: The system prompt.
            images: For a vision model, an image or a list of them: each a PIL image, an array, a path, a URL
                or a file's bytes. They go before the text of the last user message.
            videos: The same for videos. A list of PIL images or arrays is the frames of one video.
            max_tokens: The most tokens to generate. If the model sets no limit, the rest of the context.
            min_tokens: The fewest tokens to generate. Until then the end token, `stop` and `stop_token_ids`
                do not end the reply.
            temperature: The randomness, from 0 (greedy) to 100. A model that is greedy by default samples at
                1 once `top_k`, `top_p` or `min_p` is given.
            top_k: Sample from this many of the likeliest tokens. 0 or -1 is no limit.
            top_p: Sample from the likeliest tokens that add up to this probability.
            min_p: Drop the tokens whose probability is below this share of the likeliest one's.
            repetition_penalty: From 0.01 to 100. Above 1, it discourages tokens of the prompt and the reply.
            presence_penalty: From -2 to 2. It is subtracted once from the logit of each token in the reply.
            frequency_penalty: From -2 to 2. It is subtracted for each use of a token in the reply.
            logit_bias: A mapping of token ids to numbers from -100 to 100, which are added to their logits.
            seed: An integer that makes sampling repeatable, alone or in any batch.
            stop: A text, or a list of up to 64. The reply ends before the first that occurs.
            stop_token_ids: Token ids that end the reply. The token's text is left out.
            logprobs: True records each token's log-probability in `Reply.tokens`. A number up to 20 also
                records that many alternatives.
            ignore_eos: Go on past the model's end token. False by default.
            prefill: The start of the answer, which the model continues. `Reply.text` holds only what follows
                it; `Reply.messages` and `Reply.parsed` cover both.
            schema: Constrain the reply to JSON that fits a JSON Schema, a pydantic class or any type that
                pydantic knows. `Reply.parsed` has the value. The model does not see the schema, so say in the
                prompt what you want.
            choices: Constrain the reply to one of these texts. The temperature then defaults to 0.
            regex: Constrain the reply to match this pattern as a whole.
            tools: A list of the tools that the model may call: typed Python functions, or OpenAI's
                descriptions. The calls are in `Reply.tool_calls`.
            tool_choice: "auto" (the default), "none", "required", or the one tool that must be called.
            parallel_tool_calls: Allow several calls in one reply. True by default.
            run_tools: Run the called functions on this thread, give the model their results, and go on until
                it answers. They get whatever arguments the model writes, checked only against their types.
                False by default.
            max_rounds: The most rounds of calls that `run_tools` runs. By default, 8.
            reasoning_effort: "none", "minimal", "low", "medium", "high", "xhigh" or "max". It has an effect
                only if the chat template has a switch for reasoning.
            chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
            steer: A `Steering` to add to the hidden states of this request alone.
            capture: A point such as "resid_post.12", or a list of them. `Reply.captured` has their values for
                each token.

        Returns:
            The finished `Reply`.

        Raises:
            WorkbenchError: The prompt or an option is wrong, or the prompt fills the context (the error is
                then also a ValueError); or the model is not ready, its queue is full, or its engine fails.

        Example:
            >>> reply = model.ask("Name three rivers.", system="Be brief.", max_tokens=40)
            >>> print(reply.text, reply.usage.completion_tokens)
        """
        prepared = prepare_chat(prompt, options, system=system, origin="python")
        return ToolLoop(self._deployment, prepared).reply()

    def stream(self, prompt: Prompt, *, system: str | None = None, **options: Unpack[ChatOptions]) -> Stream:
        """Start a reply as `ask` does, and return as soon as the request is accepted.

        Streams that are open at the same time share a batch. With `run_tools`, the functions run on a
        background thread.

        Args:
            prompt: A text or a list of messages, as for `ask`.
            system: The system prompt.
            **options: Any other option of `ask`.

        Returns:
            A `Stream`. Iterate over it for pieces of text, read its `reply`, or await it.

        Raises:
            WorkbenchError: The request is refused, as for `ask`. Later errors are raised by reading the
                stream.

        Example:
            >>> for piece in model.stream("Why is the sky blue?"):
            ...     print(piece, end="")
        """
        prepared = prepare_chat(prompt, options, system=system, origin="python")
        return ToolLoop(self._deployment, prepared).stream_in_background()

    @overload
    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        n: None = None,
        system: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...

    @overload
    def batch(
        self, prompts: Iterable[Prompt], *, n: int, system: str | None = None, **options: Unpack[ChatOptions]
    ) -> list[list[Reply]]: ...

    def batch(
        self,
        prompts: Iterable[Prompt],
        *,
        n: int | None = None,
        system: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply] | list[list[Reply]]:
        """Generate a reply to each of many prompts, in shared batches.

        Args:
            prompts: Any number of prompts, each a text or a list of messages as for `ask`.
            n: Draw this many replies to each prompt. The temperature is then 1 where it would default to 0.
                With a `seed`, the first is the reply that `ask` gives.
            system: The system prompt of all.
            **options: Any other option of `ask`.

        Returns:
            A `Reply` for each prompt, in order. With `n`, a list of `n` for each prompt.

        Raises:
            WorkbenchError: As for `ask`, with the prompt's index. The other requests are cancelled; `map`
                goes on after an error.

        Example:
            >>> [tides, comets] = model.batch(["Define tide.", "Define comet."], n=4, max_tokens=30)
        """
        return batch(self._deployment, prompts, n, system, options)

    def complete(
        self,
        prompt: str | Reply | Sequence[int],
        *,
        suffix: str | None = None,
        **options: Unpack[CompletionOptions],
    ) -> Reply:
        """Continue a raw prompt, with no chat template.

        Args:
            prompt: A text or a list of token ids. A control token in the text, such as "<|im_end|>", is read
                as that token.
            suffix: For a model with fill-in-the-middle tokens, the text after the gap that it is to fill.
            **options: The sampling options of `ask`, and its `schema`, `choices`, `regex`, `steer` and
                `capture`.

        Returns:
            The finished `Reply`, whose text is only the continuation.

        Raises:
            WorkbenchError: As for `ask`.
        """
        prepared = prepare_completion(prompt, {**options, "suffix": suffix}, origin="python")
        return ToolLoop(self._deployment, prepared).reply()

    def score(
        self,
        texts: str | Sequence[str],
        prompt: Prompt | None = None,
        *,
        steer: Steering | None = None,
        **unknown: object,
    ) -> "pd.DataFrame":
        """Compute how likely the model finds each text.

        Args:
            texts: A text, or a list or a Series of them.
            prompt: What comes before each text. A text is continued with no chat template; after a list of
                messages, each text is scored as the answer, with thinking off. With nothing before it, a
                text's first token cannot be scored.
            steer: A `Steering` to score under. The texts count as its reply.

        Returns:
            A DataFrame with a row for each text, on a Series' own index. Its columns are `text`, `logprob`
            (the sum over its tokens), `num_tokens`, `perplexity`, and `tokens` (pairs of a token and its
            log-probability).

        Raises:
            WorkbenchError: An argument is wrong, a text is too long, the model is not ready, or its engine
                cannot score a prompt.
        """
        refuse_unknown(unknown, ["texts", "prompt", "steer"])
        return score(self._deployment, texts, prompt, steer)

    def tokenize(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """Return the token ids that the model would read.

        Args:
            prompt: A text, which is tokenized as by `complete`, with any start token. Or a list of messages,
                which goes through the chat template as in `ask`. It may exceed the context.
            **options: For messages, the `system`, `images`, `videos`, `tools`, `prefill`, `reasoning_effort`
                and `chat_template_kwargs` of `ask`.

        Raises:
            WorkbenchError: An argument is wrong, the model is not ready, or its server cannot tokenize.
        """
        return tokens.tokenize(self._deployment, prompt, options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Return the text of a list, an array or a tensor of token ids. Control tokens are spelled out.

        Raises:
            WorkbenchError: An id is not the model's, the model is not ready, or its server cannot tokenize.
        """
        return tokens.detokenize(self._deployment, token_ids)

    def split(
        self,
        texts: "str | Sequence[str] | pd.Series[str]",
        *,
        tokens: int = 1000,
        overlap: int = 0,
        **unknown: object,
    ) -> "pd.DataFrame":
        """Cut texts into chunks of at most so many tokens, at the ends of paragraphs or sentences if it can.

        Args:
            texts: A text, or a list or a Series of them.
            tokens: The most tokens in a chunk. For an embedding model, its special tokens and its prompt
                count.
            overlap: Start each later chunk with up to this many tokens of the one before. Without that, a
                text's chunks join to exactly that text.

        Returns:
            A DataFrame of `text` and `tokens`, on the texts' own index with a last level `chunk`.

        Raises:
            WorkbenchError: An argument is wrong, the model is not ready, or its server cannot tokenize.
        """
        return split(self._deployment, texts, {"tokens": tokens, "overlap": overlap} | unknown)

    def activations(
        self,
        texts: str | Iterable[Prompt],
        *,
        at: str,
        tokens: Literal["last", "mean", "all"] = "last",
        **unknown: object,
    ) -> Any:
        """Read the hidden states of many texts at one point, in shared batches.

        Args:
            texts: A text, or any number of them. A text is read as by `complete`, and a list of messages as
                by `ask`.
            at: "resid_pre.N", "attn_out.N", "mlp_out.N" or "resid_post.N", with a layer N counted from 0.
            tokens: Take each text's "last" token, the "mean" over its tokens, or "all".

        Returns:
            A float32 array with a row for each text. With "all", a list of arrays with a row for each token.

        Raises:
            WorkbenchError: An argument is wrong, a text is too long, the result would not fit the memory, or
                the model does not run on the transformers engine.
        """
        refuse_unknown(unknown, ["at", "tokens"])
        return activations.activations(self._deployment, texts, at, tokens)

    def direction(
        self,
        positive: Iterable[Prompt],
        negative: Iterable[Prompt],
        *,
        at: str,
        tokens: Literal["last", "mean"] = "last",
        **unknown: object,
    ) -> Steering:
        """Find the direction from some examples to others: the difference of their mean activations.

        Args:
            positive: Texts or conversations that show what to steer toward.
            negative: Others that show the opposite.
            at: The point to read, and later to steer, as for `activations`.
            tokens: Take each example's "last" token, or the "mean" over its tokens.

        Returns:
            A `Steering` for `steer=`.

        Raises:
            WorkbenchError: As for `activations`.

        Example:
            >>> calm = model.direction(["I am at peace"], ["I am furious"], at="resid_post.12")
            >>> model.ask("How was your day?", steer=2 * calm)
        """
        refuse_unknown(unknown, ["at", "tokens"])
        return activations.direction(self._deployment, positive, negative, at, tokens)

    def with_adapter(
        self, adapter: str | os.PathLike[str], *, name: str | None = None, **unknown: object
    ) -> "Model":
        """Add a PEFT LoRA that shares this model's engine, weights and batch.

        Args:
            adapter: A folder or a Hub id. Its weights are copied, so the folder may then change.
            name: What commands and HTTP clients call the result. By default, this model's name, a plus, and
                the adapter's. An adapter of that name is replaced.

        Returns:
            A `Model`. Its `stop` drops only the adapter.

        Raises:
            WorkbenchError: The adapter cannot be found, does not fit, or cannot be applied unmerged; or the
                model does not run on the transformers engine.
        """
        from workbench.api.commands.adapters import with_adapter

        refuse_unknown(unknown, ["name"])
        return with_adapter(self._deployment, adapter, name)

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Generate for TRL's `GRPOTrainer`, which takes this method as its `rollout_func`.

        Args:
            prompts: Texts or conversations. The trainer repeats each for its group, which shares its prompt's
                KV.
            trainer: The trainer, whose tokenizer and sampling settings apply.

        Returns:
            `prompt_ids`, `completion_ids` and `logprobs` (after the temperature), each with an entry for a
            prompt.

        Raises:
            WorkbenchError: The model was not launched from the object that is trained, or a request fails.
        """
        return rollouts(self._deployment, prompts, trainer)

    def callback(self, *, wait: float = 30, **unknown: object) -> Any:
        """Make a callback for transformers' `Trainer`, with which requests are answered between its steps.

        Args:
            wait: The most seconds that a step waits for the requests that are open. They go on after it.

        Returns:
            A `TrainerCallback`.

        Raises:
            WorkbenchError: The model was not launched from an object.
        """
        from workbench.api.tasks.trainer_callback import make_callback

        refuse_unknown(unknown, ["wait"])
        return make_callback(self._deployment, wait)

    def embed(
        self,
        texts: "str | Sequence[str] | pd.Series[str]",
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        **unknown: object,
    ) -> pooling.Rows:
        """Compute the vectors of texts, with an embedding model.

        Args:
            texts: A text, or a list or a Series of them.
            truncate: Cut off a text that is longer than the model's limit. By default it is refused, unless
                the model was launched with `truncate`.
            prompt_name: One of the model's own prompts, such as "query", to put before each text.
            dimensions: Keep only this many leading dimensions. This suits only models trained for it.

        Returns:
            A float32 array with a row for each text, or one vector if `texts` is a single text.

        Raises:
            WorkbenchError: An argument is wrong, a text is too long, or the model is not ready or does not
                embed.

        Example:
            >>> embedder = workbench.launch("sentence-transformers/all-MiniLM-L6-v2")
            >>> vectors = embedder.embed(["Bees make honey.", "Paris is in France."])
        """
        options = {"truncate": truncate, "prompt_name": prompt_name, "dimensions": dimensions}
        return pooling.embed(self._deployment, texts, options | unknown)

    def rerank(
        self,
        query: str,
        documents: "Sequence[str] | pd.Series[str]",
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        **unknown: object,
    ) -> "pd.DataFrame":
        """Rank documents by their relevance to a query, with a reranking model.

        Args:
            query: The text that the documents are ranked for.
            documents: A list or a Series of texts.
            top_n: Keep only this many of the best. By default, all.
            truncate: Cut off a query and document that together exceed the model's limit. By default they are
                refused, unless the model was launched with `truncate`.

        Returns:
            A DataFrame of `document` and `score`, best first, on the documents' own index. Scores are on the
            model's own scale.

        Raises:
            WorkbenchError: An argument is wrong, a document is too long, or the model is not ready or does
                not rerank.
        """
        return pooling.rerank(
            self._deployment, query, documents, {"top_n": top_n, "truncate": truncate} | unknown
        )

    def map(self, data: Table, template: Template, **options: Unpack[MapArguments]) -> "pd.DataFrame":
        """Fill in a template for each row of a table, and generate a reply to each.

        A row that fails spares the others. After an interrupt the finished rows are in `last_map.frame`, and
        the same call computes only the rest.

        Args:
            data: A DataFrame or a Series of pandas, polars or another library, a `datasets.Dataset`, or a
                list. The keys of a list of dicts are its columns.
            template: The prompt, or a list of messages, with `{column}` for a row's cell, or `{item}` for an
                element of a Series or a list. Put what all rows share first, so that it is computed once. A
                cell that holds a list of messages, and is the whole template, is sent as that conversation.
            system: The system prompt, which is the same for every row.
            images: The name of a column of images or their paths, or a list of names. A column of PIL images
                that the template uses needs no naming.
            videos: The same for columns of videos.
            name: What to call the column `answer`. The other columns then start with it and an underscore.
            n: Draw this many answers for each row, under a last index level `sample`. The temperature then
                defaults to 1.
            probabilities: Score each of up to 256 `choices`, add a column `p_CHOICE` for each, and answer
                with the likeliest. False by default.
            checkpoint: The path of an SQLite file that keeps finished rows, so that no later run computes
                them again.
            concurrency: The most requests open at once, up to 512. By default, enough to fill the batch.
            **options: The `schema`, `choices`, `regex`, `steer`, `prefill`, `reasoning_effort`,
                `chat_template_kwargs` and sampling options of `ask`, except `logprobs`. By default
                `max_tokens` is 512, and `temperature` is 0 unless `top_k`, `top_p` or `min_p` is given. A
                `seed` gives each row a seed of its own.

        Returns:
            A DataFrame on the data's index. It has `answer`, or a column for each of the schema's fields;
            then `error`, which says why a row has no whole answer; and `finish_reason`.

        Raises:
            WorkbenchError: The data, the template or an option is wrong, the checkpoint cannot be used, or an
                error affects every row.

        Example:
            >>> labels = model.map(df, "Is this a complaint? {review}", choices=["yes", "no"])
            >>> labels["answer"].value_counts()
        """
        return self._new_map(data, template, options)._run_in_view()

    def start_map(self, data: Table, template: Template, **options: Unpack[MapArguments]) -> "MapJob":
        """Start a `map` in the background, and return at once. Other requests go ahead of its rows.

        Args:
            data: A table, as for `map`.
            template: The prompt for each row, as for `map`.
            **options: Any option of `map`.

        Returns:
            The running `MapJob`. Its `wait` returns what `map` would, and so does awaiting it.

        Raises:
            WorkbenchError: The data, the template or an option is wrong, the checkpoint cannot be used, or
                the model is not ready. Later errors are raised by the job's `wait`.
        """
        return self._new_map(data, template, options)._run_in_background()

    def paused(self) -> AbstractContextManager[None]:
        """Pause a model that was launched from an object, so that you can train or run that object.

        On entering the block, the running step ends and the KV cache is freed. Requests wait until the block
        ends, and then go on with the new weights. Within it, `ask`, `map` and other calls that would wait are
        refused. Blocks may be nested.

        Returns:
            A context manager.

        Raises:
            WorkbenchError: On entering the block, if the model was not launched from an object, or is not
                running.

        Example:
            >>> with served.paused():
            ...     trainer.train()
        """
        return self._deployment.paused()

    def requests(self, *, texts: bool = False, **unknown: object) -> "pd.DataFrame":
        """List the open requests and the last 2,000 finished ones, from any cell, panel or client.

        Args:
            texts: Add the columns `prompt` (after the chat template) and `output` (before any parsing). They
                are None where the text was not recorded, or has been dropped for newer ones.

        Returns:
            A DataFrame with a row for each request, oldest first: its `number`, `origin`, `phase`,
            timestamps, token counts, `finish_reason`, `first_token_s`, `latency_s`, and the seconds spent in
            each phase. What an engine does not report is missing.
        """
        refuse_unknown(unknown, ["texts"])
        self._deployment.check_owner()
        telemetry = self._deployment.telemetry
        records = telemetry.snapshot().requests
        if isinstance(self._deployment, AdapterDeployment):
            records = [record for record in records if record.adapter == self.name]
        return frames.requests_frame(records, telemetry.traces() if texts else None)

    def steps(self) -> "pd.DataFrame":
        """List the last 10,000 forward passes.

        Returns:
            A DataFrame with a row for each step: its start and duration, the requests in it, its prefill,
            decode and draft tokens, and the KV blocks in use. A server reports no steps, so its frame is
            empty and comes with a warning.
        """
        self._deployment.check_owner()
        if not self._deployment.has_steps:
            warnings.warn(f"{self.name} runs in a server that shows no steps.", stacklevel=2)
        return frames.steps_frame(self._deployment.telemetry.snapshot().steps)

    def report(self) -> Report:
        """Plot the recent requests and steps.

        Returns:
            A `Report` of plotly figures, which can be saved as HTML. It holds no prompt and no reply.
        """
        self._deployment.check_owner()
        return Report(self._deployment)

    def logs(self) -> str:
        """Return the last 2,000 lines of the engine's log. They outlive a crash or a stop."""
        self._deployment.check_owner()
        return "\n".join(self._deployment.telemetry.snapshot(last=0).log)

    def stop(self) -> None:
        """End the open requests with an error, and free the model's memory.

        A kept model ends for every kernel. An attached server is only detached, and keeps running.
        """
        self._deployment.stop()

    def _new_map(
        self,
        data: object,
        template: object,
        options: Mapping[str, object],
        look_up: "LookUp | None" = None,
    ) -> "MapJob":
        """Make a job that does not run yet. `look_up` gives the text of names that are not columns."""
        from workbench.api.tasks.table.job import MapJob
        from workbench.api.tasks.table.prompts import Prompts
        from workbench.api.tasks.table.store import CarriedOver
        from workbench.api.tasks.table.task import Task

        def register(job: MapJob) -> None:
            self._last_map = job

        self._deployment.check_takes_requests()
        prompts, task = Prompts(data, template, options, look_up), Task(self._deployment, options)
        carried_over = self._last_map._carried_over if self._last_map else CarriedOver()
        return MapJob(self._deployment, prompts, task, carried_over, register)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.status}>"

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return model_card(self._deployment)


def model_card(deployment: Deployment) -> Bundle:
    if deployment.live_model:
        deployment.live_model.refresh_info()
    info, state = deployment.info, deployment.shown_state
    problems = list(filter(None, [deployment.problem]))
    if deployment.status != "ready" or info is None:
        return cards.card(deployment.name, state, {}, problems)
    facts = cards.engine_facts(info)
    if info.tokens_per_s:
        facts["Speed"] = f"{info.tokens_per_s:.0f} tokens/s for one request"
    facts["Runs"] = deployment.place
    if adapters := deployment.adapters:
        facts["Adapters"] = f"{len(adapters)}, {format_bytes(sum(each.num_bytes for each in adapters))}"
    if isinstance(deployment, AdapterDeployment):
        facts["Adapter"] = format_bytes(deployment.num_bytes)
    if commit := deployment.plan.checkpoint.commit:
        facts["Commit"] = commit[:12]
    return cards.card(deployment.name, state, facts, [*problems, *deployment.notes, *info.notes])
