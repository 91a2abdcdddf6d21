"""Cell chats, `%llm fix`, the evaluation's panel, the lens and the strength slider, in JupyterLab."""

from playwright.sync_api import expect

from tests.support import HOSTILE
from tests.support.browser import Chat, needs_chromium

pytestmark = needs_chromium


def test_cells_that_read_alike_have_turns_of_their_own(notebook, scripted_cell):
    turn = "%%llm --chat notes --max-tokens 4\nGo on."
    book = notebook(scripted_cell, turn, turn)
    for index in (1, 2, 3, 3):
        book.run(index)
    assert book.python("len(notes)") == 4
    book.run(2)
    assert book.python("len(notes)") == 2


def test_fix_shows_what_it_sent_and_its_code_can_be_copied(notebook, scripted_cell):
    fix = "with faults.script('```python\\ntotal = 1\\n```'):\n    %llm fix"
    book = notebook(scripted_cell, f"int({HOSTILE!r})", fix)
    for index in (1, 2, 3):
        book.run(index)
    book.cell(3).get_by_text("Sent", exact=True).click()
    expect(book.cell(3).locator("details pre")).to_contain_text("ValueError")
    book.cell(3).get_by_role("button", name="Copy", exact=True).click()
    expect(book.cell(3).get_by_role("button", name="Copied")).to_be_visible()
    assert book.page.evaluate("getSelection().toString()").strip() == "total = 1"


def test_an_evaluation_lists_rows_opens_one_and_is_saved(notebook, scripted_cell):
    book = notebook(
        scripted_cell,
        f"""from tests.support.echo import answering
rows = [dict(number=at, text=text, label=text) for at, text in enumerate(["yes", "no"] * 10)]
prompts = {{"right": "{{number}} <{{text}}>", {HOSTILE!r}: "{{number}} <yes>"}}
with answering(str):
    %llm evaluate --over rows --prompts prompts --gold label""",
    )
    book.run(1)
    book.run(2)
    panel = book.page.locator(".wb-evaluation")
    expect(panel).to_contain_text("“right” is better than each of the others")
    panel.locator(".wb-scores").get_by_text(HOSTILE).click()
    expect(panel).to_contain_text("1 to 8 of 10")
    panel.get_by_role("button", name="Next").click()
    expect(panel).to_contain_text("9 to 10 of 10")
    panel.locator(".wb-matrix button.wb-right").first.click()
    expect(panel).to_contain_text("1 to 8 of 10")
    panel.locator(".wb-rows tr").nth(2).click()
    expect(panel.locator(".wb-inspector")).to_contain_text("2 <yes>")
    expect(panel.locator(".wb-inspector")).to_contain_text("perplexity")
    assert "wb-scores" in str(book.save())


def test_the_lens_follows_a_long_prompt_and_the_slider_steers(notebook, tiny_folder):
    book = notebook(
        f"""import workbench
model = %llm launch '{tiny_folder}'
steering = workbench.Steering(range(48), at="resid_post.0")""",
        "workbench.inspect('Ten bytes ' * 100, lens=True, max_tokens=4)",
        "chat = %llm chat --steer steering --temperature 0 --max-tokens 8",
    )
    for index in (1, 2, 3):
        book.run(index)
    lens = book.page.locator(".wb-lens")
    tokens = lens.get_by_label("Tokens in the lens").get_by_role("option")
    tokens.nth(500).click()
    expect(tokens.nth(500)).to_have_attribute("aria-selected", "true")
    expect(lens.locator(".wb-grid tr")).to_have_count(3)
    expect(tokens.nth(501)).to_have_attribute("title", "")
    before = tokens.evaluate_all("all => all.map(own => own.title).join()")
    lens.get_by_label("Head").select_option("3")
    book.page.wait_for_function(
        "before => [...document.querySelectorAll('.wb-strip span')].map(own => own.title).join() !== before",
        arg=before,
    )
    chat = Chat(book)
    chat.root.get_by_label("Steering strength").fill("-2")
    chat.ask("Hi")
    steered, unscaled = book.python(
        "[model.ask('Hi', steer=at * steering, temperature=0, max_tokens=8).text for at in (-2, 1)]"
    )
    assert book.python("chat.messages[-1]['content']") == steered != unscaled
