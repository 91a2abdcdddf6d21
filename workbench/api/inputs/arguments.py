"""These TypedDicts declare keyword arguments for editors and type checkers.

`workbench.types.options` has their ranges and their help texts.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from workbench.api.inputs.steering import Steering
from workbench.types.options import DType, HubName, ToolFormatName


class SamplingOptions(TypedDict, total=False):
    """These options control sampling. `Model.ask` documents them."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: int | Sequence[int] | None
    logprobs: bool | int | None
    ignore_eos: bool


class ConstraintOptions(SamplingOptions, total=False):
    """These options add structured output and steering to sampling."""

    schema: Any
    choices: Sequence[str] | None
    regex: str | None
    steer: Steering | None


class CompletionOptions(ConstraintOptions, total=False):
    """These are the options of `Model.complete`."""

    capture: str | Sequence[str] | None


class ChatOptions(CompletionOptions, total=False):
    """These are the options of `Model.ask`."""

    images: Any
    videos: Any
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | Callable[..., Any] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    run_tools: bool
    max_rounds: int
    prefill: str | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None


class PromptOptions(TypedDict, total=False):
    """These options of `Model.ask` change its prompt, and `Model.tokenize` takes them too."""

    system: str | None
    images: Any
    videos: Any
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    prefill: str | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None


class TableOptions(ConstraintOptions, total=False):
    """These options of `Model.map` are also those of `workbench.evaluate`."""

    system: str | None
    images: str | Sequence[str] | None
    videos: str | Sequence[str] | None
    probabilities: bool
    checkpoint: str | os.PathLike[str] | None
    concurrency: int | None
    prefill: str | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None


class MapArguments(TableOptions, total=False):
    """These are the options of `Model.map`."""

    name: str | None
    n: int | None


class LaunchArguments(TypedDict, total=False):
    """These are the options of `workbench.launch` and `workbench.plan`."""

    name: str | None
    engine: str
    in_kernel: bool | None
    device: str | Sequence[str] | None
    dtype: DType | None
    quantize: Literal["4bit", "8bit"] | None
    context: int | None
    memory: str | int | None
    kv_tokens: int | None
    max_batch: int | None
    max_step_tokens: int | None
    prefix_cache: bool
    speculate: bool
    draft: str | os.PathLike[str] | None
    gpu_layers: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    hosts: str | Sequence[str] | None
    replicas: int | None
    ray: str | None
    threads: int | None
    python: str | os.PathLike[str] | None
    engine_arg: str | Sequence[str] | None
    revision: str | None
    hub: HubName
    adapter: str | os.PathLike[str] | None
    adapter_revision: str | None
    trust_remote_code: bool
    tool_format: ToolFormatName | None
    processor_kwargs: Mapping[str, Any] | None
    max_frames: int | None
    truncate: bool
    force: bool
    keep: bool
    idle: str | float | None
    record: bool
    tokenizer: Any
