"""The browser tests share this skip mark, and this handle on a chat panel."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import find_browser

needs_chromium = pytest.mark.skipif(
    not find_browser(), reason="needs Chromium, on PATH or named in $CHROMIUM"
)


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
