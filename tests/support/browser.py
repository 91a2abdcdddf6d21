"""Fixtures for the tests in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.lab import find_browser, open_lab

needs_chromium = pytest.mark.skipif(
    not find_browser(), reason="needs Chromium, on PATH or named in $CHROMIUM"
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with open_lab(tmp_path_factory.mktemp("lab")) as new_notebook:
        yield new_notebook


@pytest.fixture
def notebook(lab, request):
    opened = []

    def new(*cells):
        opened.append(lab(re.sub(r"\W", "_", request.node.name), ["%load_ext workbench", *cells]))
        opened[0].run(0)
        return opened[0]

    yield new
    for book in opened:  # none, if the test was skipped
        book.close()
        assert book.problems == []


@pytest.fixture
def tiny_cell(tiny_folder):
    """Launches the tiny model where `faults` can script it.

    Walking through torch's objects would cost the collector seconds, at the import and again at the exit.
    """
    return f"""import gc, workbench
gc.disable()
from tests.support import faults
gc.freeze()
gc.enable()
model = %llm launch '{tiny_folder}' --in-kernel"""


class Chat:
    def __init__(self, notebook, index=0):
        self.root = notebook.page.locator(".wb-chat").nth(index)
        self.box = self.root.get_by_label("Message", exact=True)
        self.questions, self.replies = self.root.locator(".wb-question"), self.root.locator(".wb-reply")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def send(self, text):
        before = self.questions.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.questions).to_have_count(before + 1)

    def ask(self, text):
        self.send(text)
        expect(self.button("Regenerate")).to_be_visible()
