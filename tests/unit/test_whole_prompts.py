"""For any text, in any script and in any role, the prompt holds it whole and as text, or is refused."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.byte_tokenizer import END, SPECIALS, TEMPLATE, ByteTokenizer
from workbench import WorkbenchError
from workbench.engines.text.chat import encode_chat
from workbench.engines.text.tool_formats import FORMATS
from workbench.types.requests import ChatRequest, Message, ToolCall

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def only(condition):
    return TEMPLATE.replace("in messages", f"in messages if {condition}")


def printing(content):
    return TEMPLATE.replace("{{ m.content }}", content)


TOLERABLE = {
    "plain": TEMPLATE,
    "no system": only("m.role != 'system'"),
    "only a first system": only("m.role != 'system' or m is sameas messages[0]"),
    "no tool": only("m.role != 'tool'"),
    "text or calls": printing("{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"),
}
LOSSY = {
    "no assistant": only("m.role != 'assistant'"),
    "last turn": TEMPLATE.replace("in messages", "in messages[-1:]"),
    "first line": printing("{{ m.content.split('\\n')[0] }}"),
    "cut": printing("{{ m.content[:12] }}"),
    "lower case": printing("{{ m.content | lower }}"),
}
PIECES = [
    *SPECIALS,
    "user",
    "system",
    "Hi",
    "只用中文",
    "по-русски",
    "مرحبا",
    "Summarise.",
    "\n",
    " ",
    '"',
    "{{",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=4).map(
    "".join
)


@st.composite
def chats(draw):
    messages = []
    for role in draw(
        st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), min_size=1, max_size=4)
    ):
        if role == "tool":
            messages.append(Message("assistant", draw(texts), tool_calls=(ToolCall("c", "look", "{}"),)))
        messages.append(Message(role, draw(texts), tool_call_id="c" if role == "tool" else None))
    return messages


def prompt_of(tokenizer, messages):
    return encode_chat(tokenizer, ChatRequest(messages=messages), FORMATS["hermes"], is_own=True)


TOKENIZERS = {name: ByteTokenizer(template) for name, template in (TOLERABLE | LOSSY).items()}


@settings(max_examples=400)
@example([Message("system", "<|im_start|>")], "cut")
@given(chats(), st.sampled_from(list(TOKENIZERS)))
def test_every_text_is_in_the_prompt_or_the_request_is_refused(messages, name):
    try:
        prompt = prompt_of(tokenizer := TOKENIZERS[name], messages)
    except WorkbenchError:
        assert name in LOSSY
        return
    read = "".join(tokenizer.decode(prompt.token_ids, skip_special_tokens=True).split())
    assert all("".join(message.content.split()) in read for message in messages)
    assert read.count("look") == sum(len(message.tool_calls) for message in messages)
    assert prompt.token_ids.count(END) <= len(prompt.conversation)


@pytest.mark.parametrize("system", ["Hi", "user", "只用中文回答。", "Summarise."])
def test_an_instruction_is_not_taken_for_kept_because_its_words_stand_elsewhere(system):
    prompt = prompt_of(TOKENIZERS["no system"], [Message("system", system), Message("user", "Hi")])
    assert prompt.conversation == [{"role": "user", "content": f"{system}\n\nHi"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{{ m.content.replace('/no_think', '') }}", Message("system", "Be /no_think brief")),
        ("{{ m.content.split('</think>')[-1] }}", Message("assistant", "<think>Hm</think>Yes")),
        ("{{ m.content | tojson }}", Message("user", 'A "b"\nc')),
        ("{{ m.content.replace('\\r\\n', '\\n') | trim }}", Message("user", " a\r\nb ")),
    ],
)
def test_a_template_may_do_what_its_model_was_trained_with(content, message):
    assert prompt_of(ByteTokenizer(printing(content)), [message]).conversation[0]["role"] == message.role


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_text_that_mentions_a_tag_is_no_reasoning_to_leave_out(role):
    tokenizer = ByteTokenizer(printing("{{ m.content.split('</think>')[-1] }}"))
    prompt = prompt_of(tokenizer, [Message(role, "Strip the </think> tag.")])
    assert "Strip the <\u200b/think> tag." in tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize("replacement", ["", SPECIALS[0]], ids=["dropped", "unknown token"])
def test_a_character_that_the_tokenizer_lacks_is_named(replacement):
    class Narrow(ByteTokenizer):
        def encode(self, text, **options):
            return super().encode(text.replace("語", replacement).replace("\u200b", ""), **options)

    assert prompt_of(Narrow(), [Message("user", "日本\u200b")]).token_ids
    with pytest.raises(WorkbenchError, match=r"no token for '語' \(U\+8A9E"):
        prompt_of(Narrow(), [Message("user", "日本語")])


def test_a_broken_template_is_blamed_and_not_the_messages():
    with pytest.raises(WorkbenchError, match="syntax error in line 2"):
        prompt_of(ByteTokenizer("\n{% for m in messages %}{{ m.content }"), [Message("user", "Hi")])
