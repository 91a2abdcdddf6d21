"""The panels and cell output, in JupyterLab in Chromium."""

import base64
import json
import os
import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.support import HOSTILE, SMOL, eventually, scripted_engine, servers
from tests.support.browser import Chat, needs_chromium
from tests.support.drawing import file_of, noise
from tests.support.lab import KERNEL

pytestmark = needs_chromium
AS_TEXT = HOSTILE.replace("**", "")


def test_a_conversation_with_a_real_model(notebook):
    book = notebook(f"%llm launch {SMOL}", "panel = %llm chat --max-tokens 24")
    book.run(1)
    expect(book.run(2).locator(".wb:visible")).to_have_count(1)
    chat = Chat(book)
    chat.ask("What is the capital of France?")
    expect(chat.replies).to_contain_text(["Paris"])
    chat.ask("And the capital of Italy?")
    footer = chat.root.locator(".wb-footer").last
    expect(footer).to_contain_text(re.compile(r"SmolLM2.*\d tokens/s.*\b32 of \d+ prompt tokens cached"))
    used = book.python(
        "import workbench\nworkbench.get().requests().eval('prompt_tokens + completion_tokens').tolist()[-1]"
    )
    expect(chat.root.locator(".wb-status")).to_contain_text(f"{used} of 8,192 tokens")

    chat.button("Edit").first.click()
    chat.root.get_by_label("Edit your message").first.fill("What is the capital of Spain?")
    book.page.keyboard.press("Enter")
    expect(chat.replies).to_have_text([re.compile("Madrid")])
    expect(chat.button("Regenerate")).to_be_visible()

    chat.button("Settings").click()
    chat.root.get_by_label("System prompt").fill("Be brief.")
    chat.root.get_by_label("Max tokens").fill("2")
    chat.button("Regenerate").click()
    expect(footer).to_contain_text(re.compile(r"· 2 tokens.*cut off"))
    messages = book.python("panel.messages")
    assert [message["role"] for message in messages] == ["system", "user", "assistant"]
    assert [message["content"] for message in messages][:2] == ["Be brief.", "What is the capital of Spain?"]
    expect(chat.replies).to_have_text([messages[2]["content"]])

    book.reload()
    expect(chat.replies).to_have_text([messages[2]["content"]])
    chat.ask("Thanks")
    assert len(book.python("panel.messages")) == 5
    eventually(lambda: "user: Thanks" in book.save())
    chat.button("Settings").click()
    expect(chat.root.get_by_label("System prompt")).to_have_value("Be brief.")


def test_keyboard_stop_picker_and_a_stopped_model(notebook, scripted_cell, scripted_folder):
    second = f"%llm launch '{scripted_folder}' --engine scripted --in-kernel --name small --context 64"
    book = notebook(f"{scripted_cell}\n{second}", "panel = %llm chat tiny", "panel")
    book.run(1)
    book.run(2)
    chat, keyboard = Chat(book), book.page.keyboard
    book.python("patch = faults.script('word ' * 1000, delay=0.02); patch.start()\nNone")

    chat.box.click()
    keyboard.type("dd a")  # the notebook's shortcuts for deleting and adding a cell
    keyboard.press("Shift+Enter")
    devtools = book.page.context.new_cdp_session(book.page)
    devtools.send("Input.imeSetComposition", {"text": "ゆき", "selectionStart": 2, "selectionEnd": 2})
    devtools.send(
        "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    )
    devtools.send("Input.insertText", {"text": "雪"})
    keyboard.press("Enter")
    expect(chat.replies).to_contain_text(["word word"])
    assert book.python("panel.messages")[0]["content"] == "dd a\n雪"
    expect(book.page.locator(".jp-Notebook .jp-Cell")).to_have_count(4)

    book.run(3)
    expect(Chat(book, 1).replies).to_contain_text(["word word"])
    chat.button("Stop").click()
    expect(Chat(book, 1).root.locator(".wb-footer")).to_contain_text("stopped")
    assert book.python("model.requests().finish_reason.iloc[-1]") == "cancelled"

    chat.root.get_by_label("Model").select_option("small")
    chat.ask("This makes the conversation too long for the small model.")
    expect(chat.root.get_by_role("alert").last).to_contain_text("context of 64 tokens")
    chat.button("Clear").click()
    chat.button("Clear it all?").click()
    expect(chat.questions).to_have_count(0)

    book.python("workbench.get('small').stop()")
    expect(chat.root.locator(".wb-badge")).to_have_text("stopped")
    chat.ask("Anyone there?")
    expect(chat.root.get_by_role("alert")).to_contain_text("small is stopped")
    book.python("panel.close()")
    expect(book.cell(2).locator(".wb:visible")).to_contain_text("Anyone there?")


def test_a_models_text_stays_text_live_and_saved(notebook, scripted_cell):
    reply = HOSTILE + "\n\n```python\ndef f():\n    return '<i>'\n```\nif x:\n  y"
    book = notebook(
        f"{scripted_cell}\nfaults.script({reply!r}).start();", "%llm ask Hi", "%llm dashboard", "%llm chat"
    )
    for index in range(1, 5):
        book.run(index)
    chat, page = Chat(book), book.page
    chat.ask(HOSTILE)

    def check(prose):
        expect(prose).to_contain_text(AS_TEXT)
        expect(prose.locator("strong")).to_have_text("bold")
        expect(prose.locator("pre .wb-k").first).to_have_text("def")
        assert prose.inner_text().endswith("if x:\n\xa0\xa0y")
        expect(page.locator(".wb").locator("script, img, a, mjx-container")).to_have_count(0)

    check(book.cell(2).locator(".wb-prose"))
    check(chat.replies)
    expect(chat.questions).to_have_text([HOSTILE])
    expect(page.locator(".wb-tail").first).to_contain_text("return '<i>'")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    chat.button("Copy").click()
    expect(chat.button("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == reply

    eventually(
        lambda: (
            "assistant: It costs"
            in "".join(json.loads(book.save())["cells"][4]["outputs"][1]["data"]["text/plain"])
        )
    )
    book.restart_kernel()
    expect(chat.root.locator(".wb-badge")).to_have_text("no kernel")
    book.close_tab()
    book.open_again()
    check(book.cell(2).locator(".wb-prose"))
    check(book.cell(4).locator(".wb-prose:visible").last)
    expect(book.cell(3).locator(".wb:visible")).to_contain_text("Recent requests")


BUSY_CELL = """%llm dashboard
import os, threading, time
client = workbench.serve(port=0).client()
rules = "Answer at great length. " * 20
def over_http():
    client.completions.create(model=model.name, prompt=rules + "Once", extra_body={"ignore_eos": True})
streams = [model.stream("Tell a story.", system=rules, ignore_eos=True) for _ in range(2)]
threading.Thread(target=over_http).start()
while not os.path.exists("release"):
    sum(range(10_000))"""


def test_the_dashboard_moves_while_a_cell_is_busy(notebook, tmp_path):
    slow = scripted_engine.save(tmp_path / "slow", step_s=0.05)
    book = notebook(
        f"import workbench\nmodel = %llm launch '{slow}' --engine scripted --max-batch 4",
        "%llm chat --ignore-eos",
        BUSY_CELL,
    )
    book.run(1)
    book.run(2)
    chat, dashboard = Chat(book), book.page.locator(".wb-dashboard")
    chat.send("Count for ever.")
    book.run(3, wait=False)

    def tile(name):
        return dashboard.locator(f"[data-tile={name}]")

    expect(tile("running")).to_have_text("4")
    expect(dashboard.locator(".wb-origin")).to_have_text(["chat", "python", "python", "http"])
    expect(dashboard.locator(".wb-lane .wb-phase")).to_have_text(["decode"] * 4)
    for moving in (
        *dashboard.locator(".wb-tail").all(),
        dashboard.locator(".wb-map + .wb-legend"),
        chat.replies,
    ):
        expect(moving).not_to_have_text(moving.text_content())
    expect(tile("speed")).to_have_text(re.compile(r"^[1-9]"))
    expect(tile("firstToken")).to_have_text(re.compile(r"\d m?s"))
    for drawn in (
        ".wb-map .wb-shared",
        ".wb-map .wb-owned",
        ".wb-prefill .wb-fill[d*=h]",
        ".wb-decode .wb-fill[d*=h]",
    ):
        expect(dashboard.locator(drawn).first).to_be_attached()

    chat.button("Stop").click()
    expect(chat.root.locator(".wb-footer")).to_contain_text("stopped")
    chat.send("Go on.")
    assert book.kernel_status() == "busy"

    book.page.evaluate(f"() => {{ ({KERNEL}).sendControlMessage = undefined }}")  # as in other front ends
    chat.button("Stop").click()
    expect(chat.root.get_by_role("status")).to_have_text("Waiting for the running cell…")
    (book.path.parent / "release").touch()
    expect(chat.root.locator(".wb-footer").last).to_contain_text("stopped")
    expect(chat.root.get_by_role("status", include_hidden=True)).to_be_hidden()
    expect(chat.questions).to_have_count(2)  # the copies that waited were not obeyed again

    book.python("streams += [model.stream('More', ignore_eos=True) for _ in range(3)]\nNone")
    expect(tile("waiting")).to_have_text("2")
    key = book.python("client.api_key")
    widget_state = book.python("import ipywidgets\nstr(ipywidgets.Widget.get_manager_state())")
    assert key not in book.save() + widget_state + book.page.content()

    book.python("threading.excepthook = lambda _: None\nmodel.stop()")
    expect(dashboard.locator(".wb-badge")).to_have_text("stopped")
    expect(tile("running")).to_have_text("0")
    expect(dashboard.locator(".wb-map i:not(.wb-free)")).to_have_count(0)


COUNT_MESSAGES = """import time
sent, session = [], get_ipython().kernel.session
real_send = session.send
def send(stream, message, *args, **kwargs):
    sent.append(time.monotonic())
    return real_send(stream, message, *args, **kwargs)
session.send = send
text = "".join(f"{number:04} " for number in range(1000))
faults.script(text).start();"""


def test_the_chat_panel_folds_reasoning_and_shows_calls_and_results(notebook, scripted_cell):
    tools = "from tests.support.samples import weather\npanel = %llm chat --tools weather --run-tools"
    book = notebook(scripted_cell, tools)
    book.run(1)
    book.run(2)
    first = "'<think>Let me look.</think>' + faults.call('weather', city='Oslo')"
    book.python(f"faults.replies({first}, 'It is cold.').start()\nNone")
    chat = Chat(book)
    chat.ask("Weather?")
    expect(chat.replies).to_contain_text(["It is cold."])
    expect(chat.root.locator(".wb-call summary")).to_contain_text("weather(city='Oslo') → {\"city")
    expect(chat.root.get_by_text("Let me look.")).to_be_hidden()
    chat.root.get_by_text("Reasoning").click()
    expect(chat.root.get_by_text("Let me look.")).to_be_visible()
    assert [m["role"] for m in book.python("panel.messages")] == ["user", "assistant", "tool", "assistant"]

    # A page that hears the panel's thread does not poll.
    book.python("heard = []\npanel.on_msg(lambda _, message, __: heard.append(message))\nNone")
    book.page.wait_for_timeout(1500)
    assert book.python("heard") == []


def test_the_serve_card_counts_and_copies_a_key_that_is_never_saved(notebook, scripted_cell):
    book = notebook(scripted_cell, "endpoint = %llm serve --port 0")
    book.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    book.run(1)
    book.run(2)
    card, key = book.page.locator(".wb-endpoint"), book.python("endpoint.api_key")
    expect(card.locator("[data-fact=Models]")).to_have_text("tiny")
    card.get_by_role("button", name="Copy key").click()
    assert book.page.evaluate("navigator.clipboard.readText()") == key
    book.python("faults.script('Hello').start()\nNone")
    for name, program in (("openai", sys.executable), ("curl", "sh")):
        card.get_by_role("button", name=name).click()
        command, variables = (
            [program, "-c", card.locator(".wb-snippet").inner_text()],
            {"WORKBENCH_API_KEY": key},
        )
        assert (
            "Hello"
            in subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout
        )
    expect(card.locator("[data-fact=Requests]")).to_contain_text("0 open, 2 answered")
    assert key not in book.save() + book.page.content()


def test_the_serve_card_shows_a_call_and_its_replay_side_by_side(notebook, scripted_cell):
    book = notebook(scripted_cell, "endpoint = %llm serve --port 0")
    book.run(1)
    book.run(2)
    book.python("""import contextlib
faults.replies("Old <b>answer</b>", "New answer").start()
for top_p in (1, 7):
    with contextlib.suppress(Exception):
        endpoint.client().completions.create(model="tiny", prompt="My <i>question</i>", top_p=top_p)
None""")
    card = book.page.locator(".wb-endpoint")
    card.locator(".wb-call.wb-failed").click()
    expect(card.locator(".wb-error")).to_contain_text("top_p must be")
    card.locator(".wb-call:not(.wb-failed)").click()
    expect(card.locator(".wb-text").nth(1)).to_contain_text("My <i>question</i>")
    card.get_by_role("button", name="Replay").click()
    expect(card.locator(".wb-columns").last.locator(".wb-text")).to_have_text(
        ["Old <b>answer</b>", "New answer"]
    )
    assert "My <i>" not in book.save()


def test_the_dashboard_shows_accepted_draft_tokens_and_a_sweep_draws_its_curve(notebook, scripted_cell):
    book = notebook(
        f"{scripted_cell} --speculate", "%llm dashboard", "%llm bench --concurrency 1,2 --max-tokens 4"
    )
    book.run(1)
    book.run(2)
    book.python("model.ask('Hi', logit_bias={70: 100}, max_tokens=600).text")
    expect(book.page.locator("[data-tile=accepted]")).to_have_text(re.compile(r"(9\d|100)%"))
    expect(book.run(3).locator(".js-plotly-plot")).to_contain_text("2 at once")


def test_the_panels_show_a_restart(notebook, scripted_folder):
    book = notebook(f"model = %llm launch '{scripted_folder}' --engine scripted", "%llm dashboard")
    book.run(1)
    book.run(2)
    panel = book.page.locator(".wb-dashboard")
    expect(panel.locator(".wb-badge")).to_have_text("ready")
    with scripted_engine.held_loading(scripted_folder):
        book.python("import os\nos.kill(model.pid, 9)")
        expect(panel.locator(".wb-badge")).to_have_text("restarting")
        expect(panel.get_by_role("status")).to_contain_text("was killed")
    expect(panel.locator(".wb-badge")).to_have_text("ready", timeout=90_000)
    expect(panel.get_by_role("status", include_hidden=True)).to_have_text("")
    expect(panel.locator(".wb-restarts")).to_contain_text("was killed")


def test_5000_tokens_at_full_speed_with_every_panel_open(notebook, scripted_cell):
    book = notebook(scripted_cell, "panel = %llm chat\n%llm dashboard", COUNT_MESSAGES, "%llm ask Go")
    for index in range(1, 4):
        book.run(index)
    chat, text = Chat(book), book.python("text").strip()
    chat.ask("Go")
    expect(chat.replies).to_have_text([text])
    expect(book.run(4).locator(".wb-prose")).to_have_text(text)
    expect(book.page.locator(".wb-tail").first).to_contain_text("0998 0999")
    num_messages, seconds = book.python("len(sent), sent[-1] - sent[0]")
    assert num_messages < 50 + 40 * seconds

    # A lost message is noticed, and made good.
    book.python("real = panel.send; panel.send = lambda update: setattr(panel, 'send', real)\nNone")
    book.python("panel._commands.put({'do': 'set', 'name': 'seed', 'value': 77})")
    eventually(lambda: book.python("panel.send is real"))
    chat.button("Settings").click()
    chat.send("Again")
    expect(chat.root.get_by_label("Seed")).to_have_value("77")


def test_both_panels_work_on_an_attached_server(notebook):
    metrics = "vllm:num_requests_running 3\nvllm:num_requests_waiting 7\nvllm:kv_cache_usage_perc 0.25\n"
    with servers.scripted(owned_by="vllm") as server:
        server.pages["/metrics"] = metrics + "vllm:generation_tokens_total 0\n"
        book = notebook(f"%llm attach {server.url}", "%llm chat", "%llm dashboard")
        for index in (1, 2, 3):
            book.run(index)
        chat, dashboard = Chat(book), book.page.locator(".wb-dashboard")
        chat.send("Hello")
        expect(chat.replies).to_contain_text("Hi")
        expect(chat.root.locator("meter")).to_be_hidden()  # it names no context
        for name, text in {"running": "3", "waiting": "7", "speed": "0", "cached": "\u2013"}.items():
            expect(dashboard.locator(f"[data-tile={name}]")).to_have_text(text)
        expect(dashboard.get_by_text("25.0% in use")).to_be_visible()
        expect(dashboard.get_by_text("Tokens per step")).to_be_hidden()
        expect(dashboard.locator(".wb-track .wb-sent")).to_be_attached()
        expect(dashboard.get_by_role("button", name="Pause")).to_be_hidden()
        dashboard.locator(".wb-lane").click()
        expect(dashboard.get_by_label("Prompt")).to_contain_text('"content": "Hello"')
        expect(dashboard.get_by_label("Parsed output")).to_contain_text("Hi")
        server.pages["/metrics"] = metrics + "vllm:generation_tokens_total 500\n"
        expect(dashboard.locator("[data-tile=speed]")).to_have_text(re.compile(r"^[1-9]"))
    expect(dashboard.get_by_text("25.0% in use")).to_be_hidden()  # stale figures are not shown


_DELIVER = """(element, [kind, name, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), (character) => character.charCodeAt(0))], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  element.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def test_images_are_pasted_dropped_and_picked(notebook, vision_folder):
    book = notebook(f"%llm launch '{vision_folder}' --in-kernel\npanel = %llm chat --max-tokens 3")
    book.run(1)
    chat, name = Chat(book), "<img src=x onerror=alert(1)>.png"
    large = file_of(noise(3, (2000, 2000)), "BMP")  # more than one message to a kernel may hold
    for kind, file_name, file in [("paste", name, file_of(noise(1))), ("drop", "two.png", file_of(noise(2)))]:
        chat.box.evaluate(_DELIVER, [kind, file_name, base64.b64encode(file).decode()])
    with book.page.expect_file_chooser() as choosing:
        chat.button("Attach").click()
    files = {"notes.txt": b"Hi", "large.bmp": large}
    choosing.value.set_files([{"name": key, "mimeType": "", "buffer": file} for key, file in files.items()])
    expect(chat.root.locator(".wb-attachment img")).to_have_count(3)
    expect(chat.root).to_contain_text("notes.txt is neither an image nor a video")
    chat.button("Remove two.png").click()
    expect(chat.root.locator(".wb-attachment img")).to_have_count(2)
    chat.ask("Well?")
    shown = chat.root.locator(".wb-exchange img:visible")
    assert [image.get_attribute("alt") for image in shown.all()] == [name, "large.bmp"]
    sizes = "[len(str(part)) for part in panel.messages[0]['content']]"
    assert book.python(sizes)[1] > len(large)

    chat.button("Edit").click()
    chat.button("Remove large.bmp").click()
    chat.button("Resend").click()
    eventually(lambda: len(book.python(sizes)) == 2)
    expect(shown).to_have_count(1)
    assert book.page.locator(".jp-Notebook .jp-Cell").count() == 2  # the notebook took no dropped file
