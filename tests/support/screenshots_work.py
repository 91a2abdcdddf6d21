"""These scenes show a day's work: a service's traffic, an evaluation, and a look inside the model."""

from playwright.sync_api import expect

from tests.support import SMOL
from tests.support.screenshots_inside import run_all

TRAFFIC_CELLS = [
    "%load_ext workbench",
    f"%llm launch HuggingFaceTB/SmolLM2-360M-Instruct --name large\n%llm launch {SMOL} --name small",
    "endpoint = %llm serve --port 0 --log traffic.jsonl",
    "%llm bench --models small,large --requests traffic.jsonl --concurrency 1,4,8 --target "
    "first_token_p95_s=0.3",
]
CALLS = """
import contextlib
for topic in ["tides", "volcanoes", "rainbows", "bees", "glaciers"]:
    messages = [{"role": "user", "content": f"Explain {topic} in one sentence."}]
    with contextlib.suppress(Exception):
        endpoint.client().chat.completions.create(
            model="small", messages=messages, max_tokens=40, temperature=-1 if topic == "bees" else 0
        )
None"""


def take_traffic(notebook, out):
    run_all(notebook, 3)
    notebook.python(CALLS)
    notebook.run(3)
    card = notebook.page.locator(".wb-endpoint")
    for theme, row in (("Light", 0), ("Dark", 2)):
        notebook.set_theme(theme)
        card.locator(".wb-call").nth(row).click()
        notebook.page.wait_for_timeout(500)
        card.get_by_label("Replay on").select_option("large")
        card.get_by_role("button", name="Replay").click()
        expect(card).to_contain_text("Replayed on large")
        expect(card.get_by_role("button", name="Replay")).to_be_enabled()
        card.screenshot(path=out / f"traffic-{theme.lower()}.png")
        notebook.cell(3).screenshot(path=out / f"sizing-{theme.lower()}.png")


SCENES = {"traffic": (take_traffic, TRAFFIC_CELLS)}
