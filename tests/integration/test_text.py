"""Stop strings and split characters, on their way through the engine."""

import pytest

from tests.support import faults

SPLIT_CHARACTERS = "red 🦊 வணக்கம்  green 👩‍🔬 blue"


@pytest.mark.parametrize("per_step", [1, 3])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("een bl", "red gr"), ("blue sky", "red green blue"), (["x", " g"], "red"), ("red", "")],
)
def test_stop_strings(stop, text, per_step, launch, scripted_folder):
    model = launch(scripted_folder)
    with faults.script("red green blue", per_step=per_step):
        stream = model.stream("Colours?", stop=stop)
        assert "".join(stream) == stream.reply.text == text
    assert stream.reply.finish_reason == "stop"


def test_held_back_text_is_flushed_at_the_token_limit(launch, scripted_folder):
    model = launch(scripted_folder)
    with faults.script("red green blue", per_step=4):
        reply = model.ask("Colours?", stop="green sky", max_tokens=7)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("red gre", "length", 7)


def test_characters_split_over_byte_tokens_arrive_whole(launch, scripted_folder):
    model = launch(scripted_folder)
    with faults.script(SPLIT_CHARACTERS):
        assert list(model.stream("Hi")) == list(SPLIT_CHARACTERS)
