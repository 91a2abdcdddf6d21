"""These scenes show a day's work: a service's traffic, an evaluation, and a look inside the model."""

import nbformat
from playwright.sync_api import expect

from tests.support import ROOT, SMOL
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


def cells_of(name):
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4).cells
    path = repr(str(ROOT / "notebooks" / "messages.csv"))
    return [cell.source.replace('"messages.csv"', path) for cell in cells if cell.cell_type == "code"]


def in_both_themes(notebook, out, **parts):
    for theme in ("Light", "Dark"):
        notebook.set_theme(theme)
        for name, part in parts.items():
            part.screenshot(path=out / f"{name}-{theme.lower()}.png")


def take_evaluation(notebook, out):
    run_all(notebook, 4)
    panel = notebook.page.locator(".wb-evaluation")
    panel.get_by_label("Rows", exact=True).first.select_option("0")
    expect(panel.locator(".wb-rows th")).to_have_count(4)
    panel.locator(".wb-rows tr").nth(2).click()
    expect(panel).to_contain_text("perplexity")
    in_both_themes(notebook, out, evaluation=panel)


def take_lens(notebook, out):
    run_all(notebook, 8)
    expect(notebook.page.locator(".wb-lens-body:not(.wb-stale)")).to_be_visible()
    in_both_themes(notebook, out, lens=notebook.cell(7), steering=notebook.cell(3), slider=notebook.cell(5))


FIX_CELLS = [
    "%load_ext workbench\n%llm launch HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "import pandas as pd\nsales = pd.DataFrame({'Price': [3, 5]})\nsales['price'].sum()",
    "%llm fix --temperature 0 --max-tokens 120",
]


def take_fix(notebook, out):
    run_all(notebook, 3)
    notebook.cell(2).get_by_text("Sent", exact=True).click()
    in_both_themes(notebook, out, fix=notebook.cell(2))


SCENES = {
    "traffic": (take_traffic, TRAFFIC_CELLS),
    "evaluation": (take_evaluation, cells_of("best-prompt")),
    "lens": (take_lens, cells_of("look-inside")),
    "fix": (take_fix, FIX_CELLS),
}
