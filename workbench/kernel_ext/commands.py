"""This table defines the %llm subcommands. Each passes its flags to a Python function.

They import that function late, so that loading the extension stays instant.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import workbench
from workbench.kernel_ext import asking, managing
from workbench.kernel_ext.flags import Flag, describe_flags, flags_of
from workbench.kernel_ext.output import show
from workbench.types.errors import InputError, suggest
from workbench.types.options import (
    AttachOptions,
    BenchOptions,
    CacheOptions,
    CheckOptions,
    LaunchOptions,
    MapOptions,
    Sampling,
    ServeOptions,
    SuggestOptions,
    ToolOptions,
)

MODEL = Flag("model", "Its name, or the start of it; by default the last one launched")
INTO = Flag("into", "Store the result in this variable")
KEY_FROM = Flag("api_key_from", "The notebook's or the environment's variable that holds the key")
SYSTEM = Flag("system", "The system prompt", "verbatim")
CHECK_FLAGS = flags_of(CheckOptions)
MEDIA_FLAGS = [
    Flag("images", "An image's file or URL, a variable, or with --over a column; may be repeated", "media"),
    Flag("videos", "The same, for a video", "media"),
]
STEER = Flag("steer", "A variable that holds a Steering", "variable")
NOTEBOOK_FLAGS = [
    Flag("chat", "Go on with the conversation in this variable"),
    Flag("cells", "Add the source and the text output of these cells, as 3,5-7"),
]
ANSWER_FLAGS = [
    SYSTEM,
    *MEDIA_FLAGS,
    *flags_of(Sampling),
    STEER,
    Flag("schema", "A variable that holds a class or a JSON Schema, or the schema itself", "object"),
    Flag("choices", "The only answers, with commas between, or {variable}", "list"),
    Flag("regex", "A pattern that the answer must match", "verbatim"),
]
PROMPT_FLAGS = [
    *ANSWER_FLAGS,
    Flag("capture", "Points whose values the reply keeps, such as resid_post.12", "list"),
    Flag("tools", "Functions of the notebook, with commas between", "objects"),
    Flag("tool_choice", "auto, none, required, or a tool's name"),
    *flags_of(ToolOptions),
    Flag("chat_template_kwargs", "Variables for the template, as JSON", "object"),
    INTO,
]
COMPARE_FLAGS = [
    Flag(
        "vary",
        "An option and its values, as temperature=0,1 or system={variable}; may be repeated",
        "settings",
    ),
    Flag("in_turn", "Compare one answer after the other, so that each has the machine to itself", "on"),
]
TABLE_FLAGS = [
    Flag("over", "A DataFrame, a Series or a list: answer for each row, with {column} filled in", "variable"),
    *flags_of(MapOptions),
    Flag("background", "Return a job at once, and work through the rows meanwhile", "on"),
]
OBJECT_FLAGS = [
    Flag("object", "A variable that holds a transformers or PEFT model, in place of the source", "variable"),
    Flag("tokenizer", "A variable that holds that model's tokenizer", "variable"),
]
_MODELS = "Models to compare, with commas between, or {variable}"
LAUNCH_FLAGS = flags_of(LaunchOptions)
SERVE_FLAGS = [
    *flags_of(ServeOptions),
    Flag("config", "A file that endpoint.save() wrote: launch its models, and serve them"),
    Flag("api_key", "By default WORKBENCH_API_KEY, or else a stored key"),
    Flag("api_key", "Serve without a key, on loopback only", "off"),
]


@dataclass(frozen=True)
class Command:
    """A Command is one subcommand: its help text, its function, its positional argument and its flags."""

    summary: str
    run: Callable[..., object]
    argument: Literal["source", "url", "engine", "prompt", "model", "command", "query"] | None = None
    flags: list[Flag] = field(default_factory=list)
    is_argument_optional: bool = False

    @property
    def needs_argument(self) -> bool:
        return self.argument in ("source", "url", "engine", "prompt") and not self.is_argument_optional

    def usage(self, name: str) -> str:
        argument = (self.argument or "").upper()
        return f"%llm {name} {argument if self.needs_argument or not argument else f'[{argument}]'}".strip()


def _help(command: str | None = None) -> None:
    if command:
        found = find_command(command)
        print(f"{found.usage(command)}\n\n{found.summary}.\n\n{describe_flags(found.flags)}".strip())
        return
    for name, entry in COMMANDS.items():
        print(f"{entry.usage(name):24}{entry.summary}")
    print(f"{'%%llm':24}As ask, with the cell as the prompt\n\n%llm help COMMAND lists a command's flags.")


COMMANDS = {
    "panel": Command(
        "Open the control panel, as a bare %llm does", lambda: show(workbench.control_panel()), flags=[INTO]
    ),
    "launch": Command(
        "Run a model from a Hub id, a folder or a GGUF file",
        lambda **options: show(workbench.launch(**options)),
        "source",
        [*LAUNCH_FLAGS, *OBJECT_FLAGS, INTO],
    ),
    "plan": Command(
        "Show what a launch would do, and download nothing",
        lambda **options: show(workbench.plan(**options)),
        "source",
        [*LAUNCH_FLAGS, *OBJECT_FLAGS, INTO],
    ),
    "suggest": Command(
        "List models that fit this machine, or search the Hub for some",
        managing.suggest,
        "query",
        [*flags_of(SuggestOptions), INTO],
    ),
    "attach": Command(
        "Use a model of a running OpenAI-compatible server",
        lambda **options: show(workbench.attach(**options)),
        "url",
        [
            *flags_of(AttachOptions),
            KEY_FROM,
            INTO,
        ],
    ),
    "install": Command(
        "Install an engine; no restart is needed",
        lambda **options: workbench.install(**options),
        "engine",
        [Flag("upgrade", "Take the newest version that fits, even if one is installed", "on")],
    ),
    "ask": Command(
        "Stream an answer into the cell; flags go before the prompt",
        asking.ask,
        "prompt",
        [
            MODEL,
            *NOTEBOOK_FLAGS,
            *PROMPT_FLAGS,
            Flag("compare", _MODELS, "list"),
            *COMPARE_FLAGS,
            *TABLE_FLAGS,
        ],
    ),
    "fix": Command(
        "Explain the last error, and propose code that is never run",
        asking.fix,
        "prompt",
        [MODEL, *NOTEBOOK_FLAGS, SYSTEM, *flags_of(Sampling), INTO],
        is_argument_optional=True,
    ),
    "evaluate": Command(
        "Score prompts, models and settings against gold labels, or against a reference model",
        asking.evaluate,
        flags=[
            Flag("over", "The table", "variable"),
            Flag("requests", "A traffic log or a batch file, in place of the table", "source"),
            Flag("prompts", "A variable that holds the templates, by their names", "variable"),
            Flag("gold", "The column of gold labels, or with a schema several, with commas between", "list"),
            Flag("models", f"{_MODELS}; by default the latest", "list"),
            Flag("reference", "The model whose answers the others should give"),
            Flag("metric", "A function of an answer and its gold label", "variable"),
            COMPARE_FLAGS[0],
            *(flag for flag in ANSWER_FLAGS if flag.name != "logprobs"),
            *(flag for flag in flags_of(ToolOptions) if flag.name in ("prefill", "reasoning_effort")),
            Flag("chat_template_kwargs", "Variables for the template, as JSON", "object"),
            *(flag for flag in flags_of(MapOptions) if flag.name not in ("name", "n")),
            INTO,
        ],
    ),
    "chat": Command(
        "Open a chat panel",
        lambda **options: show(workbench.chat(**options)),
        "model",
        [
            MODEL,
            *PROMPT_FLAGS,
            Flag("load", "A saved conversation's file, or a variable of messages, to go on with", "source"),
        ],
    ),
    "compare": Command(
        "Stream one prompt's answers from several models or settings",
        asking.compare,
        "prompt",
        [Flag("models", f"{_MODELS}; by default all", "list"), *COMPARE_FLAGS, *PROMPT_FLAGS],
    ),
    "inspect": Command(
        "See a reply's tokens and their alternatives, and branch off",
        lambda **options: show(workbench.inspect(**options)),
        "prompt",
        [
            MODEL,
            Flag("score", "A text to score, in place of the reply"),
            SYSTEM,
            *MEDIA_FLAGS,
            *flags_of(Sampling),
            STEER,
            Flag("lens", "Show what each layer would predict, and what a head attends to", "on"),
            INTO,
        ],
        is_argument_optional=True,
    ),
    "dashboard": Command(
        "Watch requests, batches and the KV cache",
        lambda **options: show(workbench.dashboard(**options)),
        "model",
        [MODEL, Flag("request", "Select the request with this number", "value"), INTO],
    ),
    "bench": Command(
        "Measure throughput and latency as clients are added",
        managing.bench,
        "model",
        [
            MODEL,
            Flag("models", _MODELS, "list"),
            Flag("requests", "A traffic log or a batch file, or {variable} for a list of bodies", "source"),
            *flags_of(BenchOptions),
            Flag("target", "A column and its bound, as first_token_p95_s=1; may be repeated", "settings"),
            Flag("vary", "A launch option and its values, as max_batch=4,8; may be repeated", "settings"),
            INTO,
        ],
    ),
    "serve": Command(
        "Serve every model on an OpenAI endpoint",
        lambda **options: show(workbench.serve(**options)),
        flags=[*SERVE_FLAGS, KEY_FROM, INTO],
    ),
    "list": Command("Show the running models", managing.list_models),
    "stop": Command(
        "Stop a model and free its memory",
        managing.stop,
        "model",
        [
            MODEL,
            Flag("all", "Stop every model, except those that only another kernel uses", "on"),
            Flag("endpoint", "Stop the endpoint", "on"),
        ],
    ),
    "logs": Command(
        "Show a model's log", managing.logs, "model", [MODEL, Flag("endpoint", "The endpoint's log", "on")]
    ),
    "cache": Command(
        "List the downloaded models, or remove one", managing.cache, flags=[*flags_of(CacheOptions), INTO]
    ),
    "check": Command(
        "Prove that this machine runs models rightly",
        lambda **options: show(workbench.check(**options)),
        flags=[*CHECK_FLAGS, INTO],
    ),
    "doctor": Command("Describe this installation, for a bug report", lambda: print(workbench.doctor())),
    "help": Command("Show the commands, or one command's flags", _help, "command"),
}


def find_command(name: str) -> Command:
    if name not in COMMANDS:
        raise InputError(f"There is no command %llm {name}.", suggest(name, COMMANDS))
    return COMMANDS[name]
