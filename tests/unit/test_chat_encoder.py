"""Only a template writes control tokens, and a message's text reaches the model character for character."""

import re

from hypothesis import given
from hypothesis import strategies as st

from workbench.engines.text.chat_encoder import ChatEncoder

CONTROLS = ["<s>", "<s>>", "</think>", "ab", "bc", "<a<s>b>"]  # some begin, hold or overlap others
TOKEN = re.compile("|".join(map(re.escape, sorted(CONTROLS, key=len, reverse=True))) + "|.", re.DOTALL)


def encode(template, content):
    """A token is its own spelling here. As SentencePiece does, a text gets a space before it."""
    encoder = ChatEncoder(
        set(CONTROLS), lambda chat, _: template(chat[0]["content"]), lambda text: ["▁", *TOKEN.findall(text)]
    )
    return encoder.encode([{"role": "user", "content": content}], {})


@given(st.lists(st.sampled_from([*CONTROLS, "<", "s", ">", "a", "c", "\n", " "]), max_size=8).map("".join))
def test_a_message_is_text_whatever_it_spells(content):
    assert encode(lambda text: f"<s>:{text}:<s>", content) == ["▁", "<s>", ":", *content, ":", "<s>"]


def test_a_template_still_finds_a_control_token_in_a_message():
    assert encode(lambda text: text.split("</think>")[-1].lstrip(), "So.</think>\n\nYes") == ["▁", *"Yes"]


def test_the_sides_of_a_token_that_a_template_removes_do_not_join_into_another():
    assert encode(lambda text: text.replace("</think>", ""), "<s</think>>") == ["▁", *"<s>"]
