import re

import pytest


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    from tests.support.lab import open_lab  # The quick tier does without Playwright.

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
        book.close(keep_page=True)
        assert book.problems == []


@pytest.fixture
def scripted_cell(scripted_folder):
    """This cell launches the scripted model in the kernel, where `faults` can reach it."""
    return f"""import workbench
from tests.support import faults
model = %llm launch '{scripted_folder}' --engine scripted --in-kernel"""
