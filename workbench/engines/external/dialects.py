"""A dialect describes, as data, how one OpenAI-compatible server differs from the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from workbench.types.options import Sampling

PLAIN_ALL_REDUCE_FLAG = "--disable-custom-all-reduce"
_PORTABLE = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OPENAI = {name: name for name in (*_PORTABLE, "logit_bias", "logprobs")}
_ALL = {name: name for name in Sampling.__struct_fields__}
_COMMON = frozenset(
    {"schema", "choices", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "tokenizing"}
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A Dialect lists what one kind of server supports, and its names for those things."""

    title: str
    options: Mapping[str, str]  # our sampling options that it honors, with its names for them
    no_top_k: int = -1
    extras: Mapping[str, object] = field(default_factory=dict)  # sent with every request
    counts_as_it_streams: bool = False
    no_reuse: Mapping[str, object] | None = None  # bypasses its prefix cache; None as a value is a new salt
    needs_max_tokens: bool = False  # or it cuts a completion off at 16 tokens
    abilities: frozenset[str] = frozenset(
        {"schema", "tool_choice", "parallel_tool_calls", "suffix", "dimensions"}
    )
    spelling: Literal["vllm", "sglang", "llamacpp"] | None = None  # of what OpenAI's protocol lacks
    text_field: str = "prompt"  # in /tokenize and /detokenize
    info_route: Literal["version", "api/version", "props"] | None = None  # where it reports its version
    reads_messages_whole: bool = False  # whatever the template, and with control tokens as text
    cuts_prompts: bool = False  # on OpenAI's routes, so Ollama's own are needed
    needs_strict_calls: bool = False  # or it enforces only the name of a required call
    embeds_with_rerankers: bool = False  # so an answer from /embeddings does not show the model's task
    plain_all_reduce_flag: str | None = None  # turns off its own all-reduce kernel, a known source of NaN
    metrics: Mapping[str, str] = field(default_factory=dict)  # its name for each gauge

    @property
    def unsupported(self) -> frozenset[str]:
        """Return the sampling options and request fields that this server cannot take."""
        fields = {"priority"} if self.no_reuse else {"priority", "reuse_prefix"}
        fields |= {"prefill", "reasoning_budget", "cache_salt"} - self.abilities
        fields |= {"return_token_ids"} - self.extras.keys()
        return frozenset(_ALL.keys() - self.options.keys() | fields)


# By the owner that a server names in its list of models, where it names one of its own.
DIALECTS = {
    "vllm": Dialect(
        title="vLLM",
        abilities=_COMMON | {"regex", "scoring", "truncate", "dimensions", "prefill", "cache_salt"},
        spelling="vllm",
        options=_ALL,
        info_route="version",
        needs_strict_calls=True,
        plain_all_reduce_flag=PLAIN_ALL_REDUCE_FLAG,
        extras={"return_token_ids": True},
        counts_as_it_streams=True,
        no_reuse={"cache_salt": None},
        needs_max_tokens=True,
        metrics={
            "running": "vllm:num_requests_running",
            "waiting": "vllm:num_requests_waiting",
            "kv_usage": "vllm:kv_cache_usage_perc",
            "generated_tokens": "vllm:generation_tokens_total",
            "prompt_tokens": "vllm:prefix_cache_queries_total",
            "cached_tokens": "vllm:prefix_cache_hits_total",
            "preemptions": "vllm:num_preemptions_total",
        },
    ),
    "sglang": Dialect(
        title="SGLang",
        abilities=_COMMON | {"regex", "scoring", "prefill", "cache_salt"},
        spelling="sglang",
        plain_all_reduce_flag=PLAIN_ALL_REDUCE_FLAG,
        options={name: name for name in _ALL if name != "seed"},  # ignored outside its deterministic mode
        counts_as_it_streams=True,
        no_reuse={"cache_salt": None},
        needs_max_tokens=True,
        metrics={
            "running": "sglang:num_running_reqs",
            "waiting": "sglang:num_queue_reqs",
            "kv_usage": "sglang:token_usage",
            "generated_tokens": "sglang:generation_tokens_total",
            "prompt_tokens": "sglang:prompt_tokens_total",
            "cached_tokens": "sglang:cached_tokens_total",
            "preemptions": "sglang:num_retracted_requests_total",
        },
    ),
    "llamacpp": Dialect(
        title="llama-server",
        abilities=_COMMON,
        spelling="llamacpp",
        text_field="content",
        info_route="props",
        embeds_with_rerankers=True,
        options={name: name for name in _ALL if name not in ("min_tokens", "stop_token_ids")}
        | {"repetition_penalty": "repeat_penalty"},
        no_top_k=0,
        no_reuse={"cache_prompt": False},
        metrics={
            "running": "llamacpp:requests_processing",
            "waiting": "llamacpp:requests_deferred",
            "generated_tokens": "llamacpp:tokens_predicted_total",
        },
    ),
    "workbench": Dialect(
        title="Workbench",
        options=_ALL,
        abilities=_COMMON
        | {
            "regex",
            "scoring",
            "suffix",
            "truncate",
            "dimensions",
            "prompt_name",
            *("instruction", "max_tokens_per_doc", "max_tokens_per_query", "score_scale"),
            "prefill",
            "reasoning_budget",
            "cache_salt",
        },
        spelling="vllm",
        reads_messages_whole=True,
    ),
    "library": Dialect(
        title="Ollama",
        options={name: name for name in (*_PORTABLE, "logprobs")},
        info_route="api/version",
        abilities=frozenset({"schema", "suffix", "truncate", "dimensions"}),
        cuts_prompts=True,
    ),
    "mlx_lm": Dialect(
        title="mlx_lm.server",
        options={name: name for name in (*_PORTABLE, "logit_bias", "top_k", "min_p", "repetition_penalty")},
        no_top_k=0,
        # Its penalties would look only at the last 20 tokens.
        extras={f"{kind}_context_size": 2**30 for kind in ("repetition", "presence", "frequency")},
        abilities=frozenset({"chat_template_kwargs"}),
    ),
    "other": Dialect(title="an OpenAI-compatible server", options=_OPENAI),
}
