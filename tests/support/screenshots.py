"""This program takes screenshots of every panel and card, on a real model under real load."""

import os
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.support import SMOL, VLLM_PYTHON, screenshots_inside, screenshots_media, screenshots_work
from tests.support.lab import open_lab

CELLS = [
    "%load_ext workbench",
    "%llm launch HuggingFaceTB/SmolLM2-360M-Instruct --into model",
    "%llm ask --max-tokens 60 What is a KV cache?",
    "%llm chat",
    "%llm dashboard",
    "%llm serve --port 0\n%llm list",
]
VLLM_CELLS = [
    "%load_ext workbench",
    f"%llm launch {SMOL} --engine vllm --python {VLLM_PYTHON} --engine-arg=--enforce-eager --kv-tokens 8192 "
    "--into model\n%llm list",
    "%llm dashboard",
]
LAUNCH_CELLS = [
    "%load_ext workbench",
    "%llm plan HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "%llm plan HuggingFaceTB/SmolLM2-1.7B-Instruct --memory 2GB",
    "%llm launch ./tuned --trust-remote-code",
    f"%llm launch {SMOL} --keep --idle 10m --into model\n%llm list\n%llm cache",
    "%llm dashboard",
]
TOOL_CELLS = [
    "%load_ext workbench",
    "%llm launch ./scripted --in-kernel",
    "%llm ask --tools weather --run-tools Do I need a coat in Oslo or in Atlantis?",
    "%llm chat --tools weather --run-tools",
    "%llm serve --port 0",
]
SPEED_CELLS = [
    "%load_ext workbench",
    f"%llm launch {SMOL} --speculate",
    "%llm bench --max-tokens 32",
    "%llm dashboard",
]
HYBRID_CELLS = [
    "%load_ext workbench",
    "%llm suggest",
    "%llm launch ./Qwen3.5-shaped --kv-tokens 4096 --into model",
    "%llm dashboard",
    "%llm",
]
REPLICA_CELLS = [
    "%load_ext workbench",
    f"%llm plan {SMOL} --replicas 2\n%llm launch {SMOL} --replicas 2 --into model\n%llm list",
    "%llm dashboard",
]
# No model that is small enough here both reasons and calls tools, so these replies are scripted.
SCRIPT = """
from pathlib import Path
from tests.support import faults, tiny
from tests.support.samples import weather
from workbench.engines.runners.fused.runner import FusedRunner
tiny.save("llama", Path("scripted"))
thought = "<think>Two cities are named, so I need the forecast for each before I answer.</think>"
calls = faults.call("weather", city="Oslo", days=2) + faults.call("weather", city="Atlantis")
answer = "In **Oslo**, yes: it stays at -4 degrees. There is no forecast for Atlantis."
patch = faults.replies(*[thought + calls, answer] * 2, on=FusedRunner)
None"""
BREAK = """
from pathlib import Path
from tests.support import checkpoints, tiny
checkpoints.edit_config(tiny.save("llama", Path("tuned")), auto_map={"AutoModelForCausalLM": "own.Model"})
Path("tuned/own.py").write_text("import flash_attn")"""
LOAD = """
import threading, workbench
guide = "You write for a children's science magazine. Be vivid, accurate and brief. " * 8
topics = ["tides", "volcanoes", "rainbows", "black holes", "bees", "glaciers"]
client = workbench.serve().client()
def over_http(topic):
    messages = [{"role": "system", "content": guide}, {"role": "user", "content": f"Explain {topic}."}]
    client.chat.completions.create(model=model.name, messages=messages, max_tokens=170)
def from_python(topic):
    model.ask(f"Write a long poem about {topic}.", max_tokens=170)
for index, topic in enumerate(topics):
    threading.Timer(1.5 * index, from_python if index % 3 == 2 else over_http, [topic]).start()
None"""


def main(out, only):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WORKBENCH_API_KEY"] = "only-for-images"
        with open_lab(Path(folder), scale=1.5) as new_notebook:
            scenes = {
                "quickstart": (take, CELLS),
                "launching": (take_launching, LAUNCH_CELLS),
                "tools": (take_tools, TOOL_CELLS),
                "speed": (take_speed, SPEED_CELLS),
                "hybrids": (take_hybrids, HYBRID_CELLS),
                "replicas": (take_replicas, REPLICA_CELLS),
                **screenshots_inside.SCENES,
                **screenshots_media.SCENES,
                **screenshots_work.SCENES,
                **({"vllm": (take_vllm, VLLM_CELLS)} if VLLM_PYTHON else {}),
            }
            for name in only or scenes:
                shoot, cells = scenes[name]
                shoot(notebook := new_notebook(name, cells), out)
                notebook.close()


def take(notebook, out):
    page = notebook.page
    notebook.run(0)
    notebook.run(1, wait=False)
    expect(page.locator("progress[value]")).to_be_visible()
    page.screenshot(path=out / "launching.png")
    for index in range(2, len(CELLS)):
        notebook.run(index)
    chat, dashboard = page.locator(".wb-chat"), page.locator(".wb-dashboard")
    chat.get_by_label("Message", exact=True).fill(
        "How do I count the words in a text file with Python? Be brief."
    )
    chat.get_by_role("button", name="Send").click()
    expect(chat.get_by_role("button", name="Regenerate")).to_be_visible()
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        notebook.cell(0).scroll_into_view_if_needed()
        page.screenshot(path=out / f"cells-{theme.lower()}.png")
        chat.screenshot(path=out / f"chat-{theme.lower()}.png")
        notebook.cell(5).screenshot(path=out / f"serve-{theme.lower()}.png")
        notebook.python(LOAD)
        dashboard.scroll_into_view_if_needed()
        page.wait_for_timeout(13_000)
        dashboard.screenshot(path=out / f"dashboard-{theme.lower()}.png")
        expect(dashboard.locator("[data-tile=running]")).to_have_text("0")
        if theme == "Light":
            chat.get_by_role("button", name="Settings").click()
    page.set_viewport_size({"width": 640, "height": 1500})
    notebook.cell(3).evaluate("cell => cell.scrollIntoView()")
    page.screenshot(path=out / "narrow.png")
    notebook.python("model.stop()")


def take_hybrids(notebook, out):
    notebook.python("from benchmarks import shaped\nshaped.save('Qwen3.5', '.')")
    for index in range(len(HYBRID_CELLS)):
        notebook.run(index)
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        for index, name in ((1, "suggest"), (2, "hybrid"), (4, "picker")):
            notebook.cell(index).screenshot(path=out / f"{name}-{theme.lower()}.png")
        notebook.python(LOAD)
        notebook.cell(3).scroll_into_view_if_needed()
        notebook.page.wait_for_timeout(9000)
        notebook.page.locator(".wb-dashboard").screenshot(path=out / f"states-{theme.lower()}.png")
    notebook.python("model.stop()")


def take_launching(notebook, out):
    notebook.python(BREAK)
    for index in range(len(LAUNCH_CELLS)):
        notebook.run(index)
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        for index, name in enumerate(("plan", "refusal", "failure", "kept"), 1):
            notebook.cell(index).screenshot(path=out / f"{name}-{theme.lower()}.png")
        notebook.python("import os\nos.kill(model.pid, 9)")
        expect(notebook.page.locator(".wb-dashboard .wb-badge")).to_have_text("restarting")
        notebook.cell(5).screenshot(path=out / f"restarting-{theme.lower()}.png")
        expect(notebook.page.locator(".wb-dashboard .wb-badge")).to_have_text("ready", timeout=90_000)
        notebook.cell(3).get_by_text("The end of the log").click()
    notebook.page.set_viewport_size({"width": 640, "height": 1000})
    notebook.cell(1).screenshot(path=out / "plan-narrow.png")
    notebook.python("model.stop()")


def take_tools(notebook, out):
    notebook.python(SCRIPT)
    for index in range(len(TOOL_CELLS)):
        notebook.run(index)
        if index == 1:
            notebook.python("patch.start()\nNone")
    chat = notebook.page.locator(".wb-chat")
    chat.get_by_label("Message", exact=True).fill("Do I need a coat in Oslo or in Atlantis?")
    chat.get_by_role("button", name="Send").click()
    expect(chat.get_by_role("button", name="Regenerate")).to_be_visible()
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        for index, name in enumerate(("tools-cell", "tools-chat", "endpoint"), 2):
            notebook.cell(index).screenshot(path=out / f"{name}-{theme.lower()}.png")
        for fold in chat.locator("summary").all()[:2]:
            fold.click()
        notebook.page.get_by_role("button", name="curl").click()


def take_speed(notebook, out):
    for index in range(len(SPEED_CELLS)):
        notebook.run(index)
    notebook.python("import workbench\nworkbench.get().complete('One, two, three. ' * 3, max_tokens=60).text")
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        notebook.cell(2).screenshot(path=out / f"bench-{theme.lower()}.png")
        notebook.cell(3).screenshot(path=out / f"speculation-{theme.lower()}.png")


def take_replicas(notebook, out):
    screenshots_inside.run_all(notebook, len(REPLICA_CELLS))
    dashboard = notebook.page.locator(".wb-dashboard")
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        notebook.cell(1).screenshot(path=out / f"cards-replicas-{theme.lower()}.png")
        notebook.python(LOAD)
        notebook.page.wait_for_timeout(11_000)
        if theme == "Dark":
            notebook.python("import os\nos.kill(model._deployment.pids[0], 9)")
            expect(dashboard).to_contain_text("restarting")
        dashboard.screenshot(path=out / f"dashboard-replicas-{theme.lower()}.png")
        expect(dashboard.locator("[data-tile=running]")).to_have_text("0")


def take_vllm(notebook, out):
    notebook.run(0)
    notebook.run(1)
    notebook.run(2)
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        notebook.python(LOAD)
        notebook.page.wait_for_timeout(11_000)
        notebook.page.screenshot(path=out / f"vllm-{theme.lower()}.png")
        notebook.page.locator(".wb-dashboard").screenshot(path=out / f"dashboard-vllm-{theme.lower()}.png")
        expect(notebook.page.locator("[data-tile=running]")).to_have_text("0")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
