"""The flags with which vLLM and SGLang find tool calls and reasoning in a model's replies."""

import json
import re
from contextlib import suppress
from pathlib import Path

from workbench.engines.external.arguments import has_flag
from workbench.engines.text.tool_formats import FORMATS, recognize
from workbench.types.plan import Plan


def read_template(plan: Plan) -> str:
    folder = Path(plan.tokenizer_folder)
    with suppress(OSError):
        return (folder / "chat_template.jinja").read_text("utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            template = json.loads((folder / name).read_bytes())["chat_template"]
            return template if isinstance(template, str) else "\n".join(part["template"] for part in template)
    return ""


def parser_flags(plan: Plan) -> dict[str, object]:
    template, is_vllm = read_template(plan), plan.engine == "vllm"
    form = FORMATS[plan.options.tool_format or recognize(template) or "hermes"]
    thinking = form.reasoning_parser
    if thinking is None and "<think>" in template.rpartition("add_generation_prompt")[2]:
        # Without a switch the template always opens a thought, and the other parser counts on that.
        thinking = ("qwen3", "qwen3") if "enable_thinking" in template else ("deepseek_r1", "deepseek-r1")
    has_tools = takes_tools(plan)
    return {
        "--enable-auto-tool-choice": has_tools and is_vllm,
        "--tool-call-parser": (form.vllm if is_vllm else form.sglang) if has_tools else None,
        "--reasoning-parser": thinking and thinking[not is_vllm],
    }


def takes_tools(plan: Plan) -> bool:
    """Otherwise a server would show the model no tools, or miss its calls, and say nothing."""
    is_overridden = plan.options.tool_format or has_flag(
        plan.options.engine_arg, "--chat-template", "--tool-call-parser"
    )
    template = read_template(plan)
    return bool(is_overridden or (recognize(template) and re.search(r"\{[{%][^}]*\btools\b", template)))
