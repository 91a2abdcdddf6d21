"""This program runs the quickstart in Chromium, on another interpreter's Workbench and JupyterLab."""

import argparse
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.browser import Chat
from tests.support.lab import open_lab


def main(python, screenshot):
    cells = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    with (
        tempfile.TemporaryDirectory(prefix="cahiers d'été ") as folder,
        open_lab(Path(folder), python=python) as new_notebook,
    ):
        book = new_notebook("quickstart", code)
        for index in range(len(code)):
            last = book.run(index)
        expect(last).to_contain_text("Jupiter")
        chat = Chat(book)
        chat.ask("What is the capital of France?")
        expect(chat.replies).to_contain_text(["Paris"])
        expect(book.page.locator(".wb-dashboard .wb-origin")).to_contain_text(["chat"])
        if screenshot:
            book.page.locator(".wb-dashboard").screenshot(path=screenshot)
        outputs = [out for cell in nbformat.reads(book.save(), as_version=4).cells for out in cell.outputs]
        book.problems += [out for out in outputs if out.output_type == "error" or out.get("name") == "stderr"]
        place = book.python("workbench.__file__")
        book.close()
    assert book.problems == [], book.problems
    assert not Path(place).is_relative_to(ROOT / "workbench"), "That interpreter runs the checkout."
    print(f"The quickstart ran with its panels, on {place}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--screenshot", help="where to save an image of the dashboard")
    main(**vars(parser.parse_args()))
