"""These structs define every option that users can set.

Python arguments, magic flags and HTTP fields are all checked against these.
"""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from workbench.types.checking import changed, one_or_several
from workbench.types.media import DEFAULT_FRAMES, MAX_FRAMES

Count = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0, le=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Word = Annotated[str, Meta(min_length=1)]
DType = Literal["float32", "bfloat16", "float16"]
FastPath = Literal["fixed-shapes", "triton-attention", "cuda-graphs", "device-sampler"]
SuggestTask = Literal["chat", "tools", "vision", "embed"]
HubName = Literal["huggingface", "modelscope"]
ToolFormatName = Literal[
    "hermes",
    "qwen3-coder",
    "llama3",
    "mistral",
    "mistral-nemo",
    "glm",
    "glm-4.7",
    "deepseek-v3",
    "deepseek-v3.1",
    "deepseek-v3.2",
    "deepseek-v4",
    "gpt-oss",
    "smollm",
    "llama4",
    "pythonic",
    "gemma4",
    "lfm2",
    "kimi-k2",
    "kimi-k3",
    "minimax-m1",
    "minimax-m2",
    "minimax-m3",
    "phi4-mini",
    "granite3",
    "apertus",
    "apriel",
    "nemotron",
    "cohere",
    "gigachat3",
    "functionary",
    "seed-oss",
    "minicpm5",
    "hunyuan3",
    "k2-horizon",
]
_FOR_ANY_ENGINE = (
    "name",
    "engine",
    "revision",
    "adapter_revision",
    "hub",
    "force",
    "keep",
    "idle",
    "record",
    "replicas",
    "ray",
)
MAX_ALTERNATIVES = 20
_COUNT = "a whole number of at least 1"


def about(purpose: str, expects: str) -> Meta:
    """Annotate an option with its help text, and with the words for a valid value that errors use."""
    return Meta(description=purpose, title=expects)


Recording = Annotated[
    bool, about("Hold recent prompts and replies in memory for the dashboard", "True or False")
]
Truncating = Annotated[
    bool | None, about("Cut off what the model cannot read; by default as it was launched", "True or False")
]


class Sampling(Struct, frozen=True, kw_only=True):
    """Sampling holds the parameters of generation. None stands for the model's own default."""

    max_tokens: Annotated[
        Count | None, about("Longest reply; by default the model's limit, or the rest of the context", _COUNT)
    ] = None
    min_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=2**31)],
        about("Shortest reply; until then nothing ends it", "a whole number"),
    ] = 0
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        about("Randomness; 0 always takes the likeliest token", "a number from 0 to 100"),
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        about("Keep the likeliest tokens that add up to this probability", "a number from 0 to 1"),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31)] | None,
        about("Keep this many of the likeliest tokens", "a whole number (0 or -1 for no limit)"),
    ] = None
    min_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        about("Drop tokens below this share of the likeliest one", "a number from 0 to 1"),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        about("Above 1, discourages tokens of the prompt and the reply", "a number from 0.01 to 100"),
    ] = None
    presence_penalty: Annotated[
        Penalty | None, about("Subtracted once from each token of the reply", "a number from -2 to 2")
    ] = None
    frequency_penalty: Annotated[
        Penalty | None, about("Subtracted for each use of a token in the reply", "a number from -2 to 2")
    ] = None
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None,
        about(
            "Added to the logits of the given token ids", "a mapping of token ids to numbers from -100 to 100"
        ),
    ] = None
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        about("Makes sampling repeatable", "a whole number of at most 64 bits"),
    ] = None
    stop: Annotated[
        Word | Annotated[list[Word], Meta(max_length=64)] | None,
        about("End the reply before this text", "a text or a list of up to 64 texts, none empty"),
    ] = None
    stop_token_ids: Annotated[
        TokenId | Annotated[tuple[TokenId, ...], Meta(max_length=1024)] | None,
        about("End the reply at any of these tokens", "a token id or a list of up to 1,024"),
    ] = None
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | bool | None,
        about("Record log-probabilities, with this many alternatives", "True or a whole number from 0 to 20"),
    ] = None
    ignore_eos: Annotated[bool, about("Go on past the model's end token", "True or False")] = False

    def with_defaults(self, defaults: "Sampling") -> "Sampling":
        """Return a copy whose unset options come from `defaults`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if given.keys() & {"top_p", "top_k", "min_p"} and defaults.temperature == 0:
            given.setdefault("temperature", 1.0)  # greedy decoding would ignore them
        if self.logit_bias is not None and defaults.logit_bias:
            given["logit_bias"] = defaults.logit_bias | self.logit_bias
        return replace(defaults, **given)

    @property
    def stop_strings(self) -> list[str]:
        return one_or_several(self.stop)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (self.stop_token_ids,) if isinstance(self.stop_token_ids, int) else self.stop_token_ids or ()

    @property
    def num_alternatives(self) -> int | None:
        """Return how many top log-probabilities to record, or None if none at all are wanted."""
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs


class ToolOptions(Struct, frozen=True, kw_only=True):
    """These options control how a chat's reply starts, its tool calls and its reasoning."""

    prefill: Annotated[str, about("The start of the reply, which the model continues", "a text")] = ""
    parallel_tool_calls: Annotated[bool, about("Allow several calls in one reply", "True or False")] = True
    run_tools: Annotated[
        bool, about("Run the functions, and give the model their results", "True or False")
    ] = False
    max_rounds: Annotated[Count, about("Most rounds of calls that are run", _COUNT)] = 8
    reasoning_effort: Annotated[
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None,
        about(
            "How much to think, if the template has a switch for it",
            "none, minimal, low, medium, high, xhigh or max",
        ),
    ] = None


class LaunchOptions(Struct, frozen=True, kw_only=True):
    """These options control how a model is run. None leaves the choice to the planner."""

    name: Annotated[
        Word | None, about("What to call the model; by default its source's last part", "a text")
    ] = None
    engine: Annotated[
        Word, about("auto, transformers, llama.cpp, mlx, vllm, sglang, or one that a package adds", "a text")
    ] = "auto"
    in_kernel: Annotated[bool | None, about("Run on a thread of this process", "True or False")] = None
    device: Annotated[
        Annotated[str, Meta(pattern=r"^(cpu|mps|(cuda|gpu)(:\d+)?|cuda:\d+(,cuda:\d+)+)$")] | None,
        about(
            "Where to run; by default the freest GPU",
            "one of cpu, mps, cuda, cuda:N and gpu:N, or several as cuda:0,cuda:1",
        ),
    ] = None
    dtype: Annotated[DType | None, about("Type of the arithmetic", "float32, bfloat16 or float16")] = None
    quantize: Annotated[
        Literal["4bit", "8bit"] | None, about("Shrink the weights as they load", "4bit or 8bit")
    ] = None
    context: Annotated[Count | None, about("Most tokens in a prompt plus its reply", _COUNT)] = None
    memory: Annotated[
        Word | Annotated[int, Meta(ge=1)] | None,
        about("Cap on weights plus KV cache, such as 8GB", "a size such as '8GB'"),
    ] = None
    kv_tokens: Annotated[Count | None, about("Size of the KV cache, in tokens", _COUNT)] = None
    max_batch: Annotated[Count | None, about("Most requests that run at once", _COUNT)] = None
    max_step_tokens: Annotated[Count | None, about("Most tokens in one forward pass", _COUNT)] = None
    prefix_cache: Annotated[bool, about("Reuse the KV cache of shared prefixes", "True or False")] = True
    speculate: Annotated[
        bool, about("Take draft tokens from earlier text; the answer is the same", "True or False")
    ] = False
    draft: Annotated[
        Word | None,
        about("Smaller model that proposes tokens; the answer is the same", "a Hub id or a folder"),
    ] = None
    gpu_layers: Annotated[
        Annotated[int, Meta(ge=0, le=2**30)] | None,
        about("Layers that llama.cpp puts on the GPU; by default all that fit", "a whole number"),
    ] = None
    tensor_parallel: Annotated[Count | None, about("GPUs that a server splits the model over", _COUNT)] = None
    pipeline_parallel: Annotated[Count | None, about("Stages that vLLM divides the layers into", _COUNT)] = (
        None
    )
    hosts: Annotated[
        Word | None, about("IP addresses of the Macs that share an MLX model, this one first", "a text")
    ] = None
    replicas: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        about("Engines that share the requests", "a whole number from 1 to 256"),
    ] = None
    ray: Annotated[Word | None, about("Run them on the Ray cluster at this address", "an address")] = None
    threads: Annotated[
        Count | None, about("CPU cores for transformers or llama.cpp; by default its share", _COUNT)
    ] = None
    python: Annotated[Word | None, about("The interpreter that has the server installed", "a path")] = None
    engine_arg: Annotated[
        Word | list[Word] | None, about("Passed to the server's command line", "a text or a list of texts")
    ] = None
    revision: Annotated[Word | None, about("A branch, tag or commit of the repository", "a text")] = None
    hub: Annotated[HubName, about("Where an id is looked up", "huggingface or modelscope")] = "huggingface"
    adapter: Annotated[Word | None, about("A PEFT LoRA: a folder or an id", "a path or an id")] = None
    adapter_revision: Annotated[Word | None, about("A branch, tag or commit of the adapter", "a text")] = None
    trust_remote_code: Annotated[
        bool, about("Run the Python code that comes with the model", "True or False")
    ] = False
    tool_format: Annotated[
        ToolFormatName | None,
        about(
            "How the model writes tool calls; by default as its template does",
            f"one of {', '.join(get_args(ToolFormatName))}",
        ),
    ] = None
    processor_kwargs: Annotated[
        dict[str, Any] | None,
        about("Settings for a vision model's processor, as JSON", "a mapping of names to JSON values"),
    ] = None
    max_frames: Annotated[
        Annotated[int, Meta(ge=2, le=MAX_FRAMES)] | None,
        about(
            f"Frames taken from a video; by default {DEFAULT_FRAMES}",
            f"a whole number from 2 to {MAX_FRAMES}",
        ),
    ] = None
    truncate: Annotated[
        bool, about("By default, cut off what an embedding or reranking model cannot read", "True or False")
    ] = False
    force: Annotated[bool, about("Launch what the plan refuses", "True or False")] = False
    keep: Annotated[bool, about("Let the model outlive a restart of the kernel", "True or False")] = False
    idle: Annotated[
        Word | Annotated[float, Meta(gt=0, le=1e9)] | None,
        about("Unload the model when unused for this long, such as 10m", "a duration such as '10m'"),
    ] = None
    record: Recording = True

    @property
    def num_parts(self) -> int:
        """Return the number of shards that a server is asked to split one engine's model into."""
        return (self.tensor_parallel or 1) * (self.pipeline_parallel or 1)

    @property
    def is_split_over_ray(self) -> bool:
        """Return whether the Ray cluster runs the shards of one engine, rather than whole replicas."""
        return bool(self.ray and not self.replicas and self.num_parts > 1)

    @property
    def given(self) -> dict[str, Any]:
        """Return the options that the user set and that the engine must support."""
        return {name: value for name, value in changed(self).items() if name not in _FOR_ANY_ENGINE}


class ServeOptions(Struct, frozen=True, kw_only=True):
    """These options say where the endpoint listens, and who may use it."""

    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        about("By default 8000, or else a free one", "a whole number from 0 to 65535"),
    ] = None
    host: Annotated[Word, about("Address to listen on; by default loopback", "an address")] = "127.0.0.1"
    cors: Annotated[
        Word | list[Word] | None, about("A web page's origin that may call it", "an origin or a list of them")
    ] = None
    media_hosts: Annotated[
        Word | list[Word] | None,
        about("A host from which clients may have images fetched", "a host or a list of them"),
    ] = None
    log: Annotated[Word | None, about("A file to which each call is appended", "a path")] = None


class AttachOptions(Struct, frozen=True, kw_only=True):
    """These options choose the model of a running server to attach to."""

    model: Annotated[Word | None, about("The server's name for it, if it has several", "a text")] = None
    name: Annotated[
        Word | None, about("What to call it here; by default that name's last part", "a text")
    ] = None
    force: Annotated[bool, about("Attach even if it repeats one token", "True or False")] = False
    record: Recording = True


_Level = Annotated[int, Meta(ge=1, le=512)]
_Rate = Annotated[float, Meta(ge=0.001, le=100_000)]


class BenchOptions(Struct, frozen=True, kw_only=True):
    """These options set the load of a benchmark sweep."""

    concurrency: Annotated[
        _Level | Annotated[tuple[_Level, ...], Meta(min_length=1)] | None,
        about(
            "Numbers of clients, with commas between; by default 1,2,4,8,16",
            "a number or a list of numbers from 1 to 512",
        ),
    ] = None
    rate: Annotated[
        _Rate | Annotated[tuple[_Rate, ...], Meta(min_length=1)] | None,
        about(
            "Requests per second, in place of clients; several with commas between",
            "a number or a list of numbers from 0.001 to 100,000",
        ),
    ] = None
    seed: Annotated[int, about("Seed of the arrival times", "a whole number")] = 0
    prompt_words: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None,
        about("Length of each random prompt; by default 64", _COUNT),
    ] = None
    max_tokens: Annotated[
        Count | None, about("Length of each reply; by default 64, or as the request says", _COUNT)
    ] = None


class CheckOptions(Struct, frozen=True, kw_only=True):
    """These options say what `check` proves."""

    device: Annotated[
        Annotated[str, Meta(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] | None,
        about("The device to check; by default the one that a launch would take", "cpu, mps, cuda or cuda:N"),
    ] = None


class BatchOptions(Struct, frozen=True, kw_only=True):
    """These options control how `batch` runs over its prompts."""

    n: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        about("Replies to each prompt", "a whole number from 1 to 100,000"),
    ] = None


class MapOptions(Struct, frozen=True, kw_only=True):
    """These options control how `map` runs over a table."""

    name: Annotated[
        Word | None, about("What to call the answer's column, and to put before the others", "a text")
    ] = None
    n: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        about("Draws for each row", "a whole number from 1 to 100,000"),
    ] = None
    probabilities: Annotated[bool, about("Add each choice's probability", "True or False")] = False
    checkpoint: Annotated[
        Word | None, about("A file that keeps finished rows, so that none is computed twice", "a path")
    ] = None
    concurrency: Annotated[
        _Level | None,
        about("Most requests open at once; by default enough to fill the batch", "a number from 1 to 512"),
    ] = None


class SplitOptions(Struct, frozen=True, kw_only=True):
    """These options size the chunks of a text."""

    tokens: Annotated[Count, about("Most tokens in a chunk", _COUNT)] = 1000
    overlap: Annotated[Annotated[int, Meta(ge=0)], about("Tokens that a chunk repeats", "a whole number")] = 0


class RerankOptions(Struct, frozen=True, kw_only=True):
    """These options control how documents are reranked."""

    truncate: Truncating = None
    top_n: Annotated[Count | None, about("Keep only this many of the best", _COUNT)] = None


class EmbedOptions(Struct, frozen=True, kw_only=True):
    """These options control how texts are embedded."""

    truncate: Truncating = None
    prompt_name: Annotated[Word | None, about("One of the model's own prompts, such as query", "a text")] = (
        None
    )
    dimensions: Annotated[Count | None, about("Keep only this many leading dimensions", _COUNT)] = None


class SuggestOptions(Struct, frozen=True, kw_only=True):
    """These options choose the models that are suggested."""

    task: Annotated[SuggestTask, about("What the model is for", "chat, tools, vision or embed")] = "chat"


class CacheOptions(Struct, frozen=True, kw_only=True):
    """These options list or remove downloaded models."""

    remove: Annotated[Word | None, about("Delete the model with this id", "a text")] = None
    hub: Annotated[HubName | None, about("Only this hub's models", "huggingface or modelscope")] = None
