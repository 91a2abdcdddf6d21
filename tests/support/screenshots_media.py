"""These scenes show the panels with a vision model and with an embedding model."""

from playwright.sync_api import expect

from tests.support import EMBEDDER, RERANKER, SMOL_VLM
from tests.support.browser import Chat
from tests.support.drawing import file_of, film, shape
from tests.support.screenshots_inside import run_all, themes

CORPUS = """
import threading, time
from benchmarks.pooling import passages
threading.Thread(target=model.embed, args=[passages(900)]).start()
for query in ["Where is my parcel?", "Is the switch loose?", "Which lamp gives warm light?"] * 3:
    time.sleep(0.5)
    model.embed([query, "Another way to ask it"][: 1 + len(query) % 2])
None"""


def _attach(chat, files):
    count = chat.root.get_by_role("button", name="Remove").count() + len(files)
    payloads = [{"name": name, "mimeType": "", "buffer": file} for name, file in files.items()]
    chat.root.locator("input[multiple]").set_input_files(payloads)
    expect(chat.root.get_by_role("button", name="Remove")).to_have_count(count)


def take_images(notebook, out):
    run_all(notebook, 4)
    chat = Chat(notebook)
    _attach(chat, {"circle.png": file_of(shape("circle", "crimson"))})
    chat.ask("What shape is this?")
    _attach(chat, {"triangle.png": file_of(shape("triangle", "seagreen"))})
    chat.ask("And what is in this image?")
    chat.root.locator(".wb-log").evaluate("log => { log.style.height = '450px'; }")
    _attach(
        chat,
        {"square.png": file_of(shape("square", "royalblue")), "garden.mp4": film([shape("circle", "red")])},
    )
    chat.box.fill("What do these have in common?")
    notebook.page.locator(".wb-lane").last.click()
    for suffix in themes(notebook):
        notebook.cell(1).screenshot(path=out / f"card-vision-{suffix}.png")
        chat.root.screenshot(path=out / f"chat-images-{suffix}.png")
        notebook.page.locator(".wb-dashboard").screenshot(path=out / f"dashboard-images-{suffix}.png")


def take_embeddings(notebook, out):
    run_all(notebook, 4)
    notebook.python(CORPUS)
    for suffix in themes(notebook):
        notebook.page.locator(".wb-dashboard").screenshot(path=out / f"dashboard-embeddings-{suffix}.png")
        notebook.cell(2).screenshot(path=out / f"cards-embeddings-{suffix}.png")
        notebook.page.locator(".wb-lane").first.click()


SCENES = {
    "images": (
        take_images,
        [
            "%load_ext workbench",
            f"""%llm launch {SMOL_VLM} --processor-kwargs '{{"do_image_splitting": false}}'""",
            "%llm chat --max-tokens 30",
            "%llm dashboard",
        ],
    ),
    "embeddings": (
        take_embeddings,
        [
            "%load_ext workbench",
            f"%llm launch {RERANKER}",
            f"%llm plan {EMBEDDER}\n%llm launch {EMBEDDER} --into model\n%llm serve --port 0",
            "%llm dashboard",
        ],
    ),
}
