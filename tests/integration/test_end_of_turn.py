"""A reply ends at its template's end of turn, and at a stop text that holds a control token."""

import pytest

from tests.support import faults, scripted_engine


def turns(end, thought=""):
    return "{% for m in messages %}{{ m.role }}: " + thought + "{{ m.content }}" + end + "\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "controls", "ends"),
    [
        (turns("<|done|>"), ["<|done|>"], True),
        (turns("<|done|>"), [], True),  # the vocabulary spells it in pieces
        (turns("<|done|><|im_end|>"), ["<|done|>"], False),
        (turns("<|done|>", "{% if m.thinking %}{{ m.thinking }}<|done|>{% endif %}"), ["<|done|>"], False),
    ],
)
def test_only_a_chat_ends_at_the_templates_end_of_turn(launch, folder, template, controls, ends):
    tokenizer = scripted_engine.with_tokens(folder, controls, template)
    model = launch(folder)
    with faults.script("Yes<|done|>user: More", tokenizer):
        assert model.ask("Hi").text == ("Yes" if ends else "Yesuser: More")
        assert model.complete("Hi").text.endswith("More")
    assert model._deployment.info.adjustments == ({"end_of_turn"} if ends else set())


def test_a_control_token_of_any_spelling_ends_a_turn(launch, folder):
    tokenizer = scripted_engine.with_tokens(folder, ["[|endofturn|]"], turns("[|endofturn|]"))
    with faults.script("Yes[|endofturn|]user: More", tokenizer):
        assert launch(folder).ask("Hi").text == "Yes"


def test_a_grammar_lets_the_model_end_its_turn(launch, folder):
    tokenizer = scripted_engine.with_tokens(folder, ["<|done|>"], turns("<|done|>"))
    reply = launch(folder).ask("Hi", regex="a+", logit_bias={tokenizer.find("<|done|>"): 100}, max_tokens=9)
    assert (reply.text, reply.finish_reason) == ("a", "stop")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|sep|>", "a <"), ("<|sep|>c", "a <b"), ("b<|sep|>", "a <"), ("<|sep|>z", "a <bc"), ("|", "a <bc")],
)
def test_a_stop_text_may_hold_a_control_token(launch, folder, stop, expected):
    tokenizer = scripted_engine.with_tokens(folder, ["<|sep|>"])
    model = launch(folder)
    with faults.script("a <<|sep|>b<|sep|>c", tokenizer):
        assert (model.ask("Hi", stop=stop).text, model.complete("Hi", stop=stop).text) == (expected, expected)
