"""Real chat templates: each renders tool calls, and our parser must read them back.

python -m benchmarks.templates FOLDER_OF_JINJA_FILES
"""

import argparse
import json
import re
from os.path import commonprefix
from pathlib import Path

from tests.support import tiny
from workbench.api.inputs.requests import prepare_chat
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.text.prompt_renderer import PromptRenderer
from workbench.engines.text.reply_parser import ReplyParser
from workbench.engines.text.tokenizer import spell
from workbench.engines.text.tool_formats import FORMATS, ToolFormat, recognize

_FAMILIES = re.compile("Hermes|Qwen-|Qwen3-Coder|Qwen3.5|meta-llama|istral|GLM|deepseek|gpt-oss|SmolLM")
_ARGUMENTS = [{"city": "Oslo", "days": 2, "tags": ["a", "b"]}, {"city": "1234"}]
_ENDS = re.compile(r"<\|(im_end|eot_id|eom_id|observation|call|end_of_text)\|>|</s>|<｜end▁of▁sentence｜>")


def weather(city: str, days: int = 1, tags: list[str] | None = None) -> str:
    """The forecast."""
    return "Snow"


def _check(template: str) -> str:
    """Raises if it fails."""
    raw = tiny.byte_tokenizer(template)
    raw.bos_token = tiny.SPECIALS[0]
    tokenizer, name = LibraryTokenizer(raw, vocab_size=len(raw), end_ids=set()), recognize(template)
    form = FORMATS[name or "hermes"]
    renderer, expected = PromptRenderer(tokenizer, name), _ARGUMENTS[: 1 if form.between is None else 2]
    calls = [
        {"id": f"call_{n}", "function": {"name": "weather", "arguments": a}} for n, a in enumerate(expected)
    ]
    asked = [{"role": "user", "content": "Cold?"}]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Snow"} for call in calls]
    requests = [
        prepare_chat(messages, {"tools": [weather]}, origin="python").request
        for messages in (asked, [*asked, {"role": "assistant", "tool_calls": calls}, *results])
    ]
    before, after = (spell(tokenizer, renderer.render(request).token_ids) for request in requests)
    if "weather" not in before or "Snow" not in after:
        raise ValueError("the tools or the results do not reach the prompt")
    prompt = before
    before, after = (text.rpartition("Cold?")[2] for text in (before, after))
    turn = _ENDS.split(after[len(commonprefix([before, after])) :])[0]  # noqa: RUF071
    turn = after[: after.index(turn) + len(turn)]
    parts = ReplyParser(form, requests[0].tools).finish(_from_first_marker(turn, form))
    if [json.loads(call.arguments) for call in parts.calls] != expected or parts.text:
        raise ValueError(f"read as {parts}")
    return "by the system prompt" if "You can call these functions" in prompt else "by the template"


def _from_first_marker(turn: str, form: ToolFormat) -> str:
    """What comes before it is the template's header and an empty thought, which a model does not write."""
    markers = (*form.wrappers, *form.opens, *["{"] * form.is_bare, *[" to="] * form.has_channels)
    return turn[min((turn.index(marker) for marker in markers if marker in turn), default=0) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    paths = [path for path in sorted(arguments.folder.glob("*.jinja")) if _FAMILIES.search(path.name)]
    num_right = 0
    for path in paths:
        template = path.read_text()
        try:
            verdict = f"ok, tools shown {_check(template)}"
            num_right += 1
        except Exception as error:
            verdict = f"FAIL: {error}"
        print(f"{path.stem:50}{recognize(template) or 'unknown':15}{verdict[:200]}")
    print(f"{num_right} of {len(paths)}")


if __name__ == "__main__":
    main()
