"""Python functions as tools, and how tools reach the prompt."""

import json
import threading

import pandas as pd
import pydantic
import pytest

import workbench
from tests.support import faults, scripted_engine
from tests.support.byte_tokenizer import TEMPLATE
from tests.support.faults import call
from tests.support.samples import weather

WITH_TOOLS = "{# <tool_call> #}{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + TEMPLATE


def prompt_of(model, prompt, **options):
    prompts = []
    with faults.spy_on_prompts(prompts):
        model.ask(prompt, max_tokens=1, **options)
    return prompts[0]


def test_a_function_is_described_by_its_types_and_its_docstring(launch, folder):
    scripted_engine.with_tokens(folder, [], WITH_TOOLS)
    prompt = prompt_of(launch(folder), "Hi", tools=[weather])
    [tool] = json.loads(prompt.removeprefix("TOOLS ").partition("<|im_start|>")[0])
    assert tool["function"]["description"] == "The forecast for a city."
    assert tool["function"]["parameters"]["required"] == ["city"]
    assert tool["function"]["parameters"]["properties"] == {
        "city": {"type": "string", "description": "Its English name."},
        "days": {"type": "integer", "default": 1},
    }
    assert "system" not in prompt


def test_a_template_that_ignores_tools_gets_them_in_its_system_prompt(model):
    system = prompt_of(model, "Hi", system="Be brief.", tools=[weather]).partition("<|im_end|>")[0]
    assert [text in system for text in ("Be brief.", '"name": "weather"', "<tool_call>")] == [True] * 3
    assert "weather" not in prompt_of(model, "Hi", tools=[weather], tool_choice="none")


def test_a_template_with_a_format_that_we_cannot_read_is_not_shown_the_tools(launch, folder):
    scripted_engine.with_tokens(folder, [], WITH_TOOLS.replace("<tool_call>", "<other_call>"))
    prompt = prompt_of(launch(folder), "Hi", tools=[weather])
    assert ("TOOLS" in prompt, "<tool_call>" in prompt) == (False, True)


def test_calls_are_returned_and_a_conversation_goes_on_from_them(model):
    with faults.script(f"One moment.\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"):
        reply = model.ask("Hi", tools=[weather])
        only = model.ask("Hi", tools=[weather], parallel_tool_calls=False)
    assert (reply.text, reply.finish_reason, len(only.tool_calls)) == ("One moment.", "tool_calls", 1)
    assert [c.arguments for c in reply.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Snow"} for c in reply.tool_calls]
    prompt = prompt_of(model, [{"role": "user", "content": "Hi"}, reply, *results], tools=[weather])
    assert (prompt.count(call("weather", city="Lima")), prompt.count("Snow")) == (1, 2)


def test_markers_that_are_control_tokens_are_read_and_others_stay_out(launch, folder):
    tokenizer = scripted_engine.with_tokens(folder, ["[TOOL_CALLS]", "[ARGS]", "[INST]"])
    model = launch(folder, tool_format="mistral")
    with faults.script('Yes[INST].[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', tokenizer):
        reply = model.ask("Hi", tools=[weather])
    assert (reply.text, reply.tool_calls[0].arguments) == ("Yes.", {"city": "Oslo"})
    assert 258 in model.ask("Hi", tools=[weather], tool_choice="required", max_tokens=3).token_ids


def test_the_loop_runs_functions_and_gives_errors_back_to_the_model(model):
    async def table():
        return pd.DataFrame({"n": range(100)})

    first = call("weather", city="Atlantis") + call("weather", town="Oslo")
    with faults.replies(first, call("weather", city="Oslo", days="2") + call("table"), "Cold."):
        reply = model.ask("Hi", tools=[weather, table], run_tools=True)
    sunk, wrong, forecast, rows = (m["content"] for m in reply.messages if m["role"] == "tool")
    assert (sunk, "city: Field required" in wrong) == ("LookupError: It has sunk", True)
    assert (json.loads(forecast)["degrees"], len(json.loads(rows))) == ([-4, -4], 100)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("Cold.", [], "stop")
    assert reply.usage.completion_tokens == len(reply.token_ids) > len(first)


def test_an_error_that_quotes_the_arguments_and_defaults_given_as_fields(model):
    def fail(city: str = pydantic.Field(description="Where"), days: int = pydantic.Field(3, ge=1)):
        raise ValueError({"city": city}, days)

    assert '"required": ["city"]' in prompt_of(model, "Hi", tools=[fail])
    with faults.replies(call("fail", city="Oslo"), "Sorry."):
        reply = model.ask("Hi", tools=[fail], run_tools=True)
    assert (reply.messages[1]["content"], reply.text) == ("ValueError: ({'city': 'Oslo'}, 3)", "Sorry.")


def test_a_stop_text_counts_only_in_the_answer(model):
    with faults.script(f"<think>a\nb</think>\n\n{call('weather', city='Oslo')}\nOne\nTwo"):
        reply = model.ask("Hi", tools=[weather], stop="\nTwo")
    assert (reply.reasoning, len(reply.tool_calls), reply.text.strip()) == ("a\nb", 1, "One")


def test_the_loop_is_bounded(model):
    threads = []

    def again():
        threads.append(threading.current_thread())

    with faults.script(call("again")):
        reply = model.ask("Hi", tools=[again], run_tools=True, max_rounds=3)
    assert threads == [threading.current_thread()] * 3
    assert (reply.finish_reason, len(reply.tool_calls)) == ("tool_calls", 1)
    assert "stopped at max_rounds" in reply._repr_mimebundle_()["text/html"]


def test_a_stream_runs_the_loop_unread_and_a_cancel_runs_no_more(model):
    entered, release, calls = threading.Event(), threading.Event(), []

    def slow():
        calls.append(entered.set())
        release.wait(10)

    with faults.script(call("slow") * 2):
        stream = model.stream("Hi", tools=[slow], run_tools=True)
        assert entered.wait(10)
        stream.cancel()
        assert stream.reply.finish_reason == "cancelled"
        release.set()
    assert model.ask("Hi", max_tokens=1).token_ids
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": weather}, "must be a list"),
        ({"tools": [lambda: 1]}, "Define it with def"),
        ({"tools": [weather, weather]}, "Two tools are called weather"),
        ({"tools": [threading.Thread.join, {"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tools": [{"name": "f"}], "run_tools": True}, "must be a Python function"),
        ({"tools": [weather], "tool_choice": "wether"}, "Did you mean weather"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        model.ask("Hi", **options)


def test_what_a_model_or_a_tool_wrote_stays_text(model):
    def echo(text: str):
        return text

    evil = "<img src=x onerror=alert(1)>"
    with faults.replies(f"<think>{evil}</think>{call('echo', text=evil)}", "Done."):
        html = model.ask("Hi", tools=[echo], run_tools=True)._repr_mimebundle_()["text/html"]
    assert ("<img" in html, html.count("<details"), "<details open" in html) == (False, 2, False)
