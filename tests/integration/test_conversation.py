"""Conversations as files."""

import json

import pytest

import workbench
from tests.support import ROOT, command, eventually, faults
from workbench.api.inputs.requests import prepare_chat

SAMPLE = ROOT / "tests" / "formats" / "conversation-1.json"
ODD = [
    {"role": "assistant", "content": "I speak first.", "refusal": None},
    {"role": "user", "content": [{"type": "text", "text": "In parts"}], "name": "one"},
    {"role": "user", "content": "Twice"},
    {"role": "developer", "content": "In the middle"},
    {"role": "tool", "content": "Nobody asked", "tool_call_id": "lost"},
    {"role": "assistant", "content": ""},
]


@pytest.fixture
def chat(launch, scripted_folder, panels):
    launch(scripted_folder)

    def open_panel(**options):
        panels.append(workbench.chat(**options))
        return panels[-1]

    return open_panel


def test_a_saved_conversation_opens_whole_and_goes_on(chat, tmp_path):
    stored, panel = json.loads(SAMPLE.read_text("utf-8")), chat(load=SAMPLE)
    assert panel.messages == stored["messages"]
    state = command(panel, "nothing")
    assert (state["settings"]["temperature"], state["settings"]["system"], state["busy"]) == (
        0.3,
        "Be brief.",
        False,
    )
    assert "-4" in state[f"exchange:{state['exchanges'][0]}"]["html"]
    with faults.script("Yes."):
        command(panel, "send", text="Sure?")
        eventually(lambda: panel.messages[-1]["content"] == "Yes.")
    panel.save(path := tmp_path / "gespräch.json")
    panel.save(path)
    more = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes."}]
    assert json.loads(path.read_text("utf-8")) == stored | {
        "model": "tiny",
        "messages": stored["messages"] + more,
    }
    assert command(chat(load=path, temperature=1), "nothing")["settings"]["temperature"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("body", [ODD, {"model": "other", "messages": ODD}])
def test_a_bare_list_or_a_requests_body_loads_too(chat, tmp_path, body, encoding):
    (path := tmp_path / "talk.json").write_text(json.dumps(body, indent=1), encoding, newline="\r\n")
    panel = chat(load=path)
    assert panel.messages == chat(load=ODD).messages == ODD
    shown = json.dumps(command(panel, "nothing"))
    assert all(message.content in shown for message in prepare_chat(ODD, {}, origin="").request.messages)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ('{"cells": []}', "holds no conversation"),
        ('{"format": "workbench-conversation", "version": 2, "messages": []}', "version 2.*Upgrade"),
        ('{"format": "workbench-conversation", "version": "1", "messages": []}', "is a number"),
        ('[{"role": "assistant", "tool_calls": [{"function": {}}]}]', r"tool_calls\[0\].function.name"),
        ('[{"role": "robot", "content": "Hi"}]', r"messages\[0\] has the unknown role"),
        ('{"messages": [], "temperature": "hot"}', "temperature must be"),
    ],
)
def test_another_file_is_refused_and_never_overwritten(chat, tmp_path, text, message):
    (path := tmp_path / "other.json").write_text(text or " ")
    with pytest.raises(workbench.WorkbenchError, match=message):
        chat(load=path)
    with pytest.raises(workbench.WorkbenchError, match="left as it is"):
        chat(load=ODD).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text or " "]


def test_a_save_replaces_only_an_earlier_state_of_the_same_conversation(chat, tmp_path):
    work = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "An hour's work"}]
    chat(load=work).save(path := tmp_path / "chat.json")
    (cleared := chat(load=path))._handle({"do": "clear"})
    for other in (chat(), chat(load=work[:1]), cleared):
        with pytest.raises(workbench.WorkbenchError, match="holds another conversation"):
            other.save(path)
    assert chat(load=path).messages == work

    chat(load=[*work, *work]).save(path)
    chat(load=path, system="Be brief.").save(path)
    assert len(chat(load=path).messages) == 5
