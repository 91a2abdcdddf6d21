"""A table's template is filled from its cells."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.api.tasks.table.prompts import Prompts


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{a} and {a}", "{b} and {b}"),
        ("{prix unité}: {n} {f} {v}", "x: 1 0.1 [1, 2]"),
        (unicodedata.normalize("NFD", "{prix unité}"), "x"),
        ("{price ($)} {7}", "5 seven"),
        (r'{n} {"json": {"n": 1}} \frac{1}{2} {} $5', r'1 {"json": {"n": 1}} \frac{1}{2} {} $5'),
        ('{{n}} {{other}} {{price ($)}} {"n": {n}}', '{n} {other} {price ($)} {"n": 1}'),
    ],
)
def test_a_template_is_filled_once(template, expected):
    cells = {
        "a": "{b}",
        "b": "no",
        "prix unité": "x",
        "n": 1,
        "v": np.array([1, 2]),
        "price ($)": 5,
        7: "seven",
    }
    table = pd.DataFrame([cells]).assign(f=np.float32(0.1))
    assert Prompts(table, template, {}).prompt(0).content == expected


@given(st.text("{}ab ", max_size=12), st.text("{}ab\\$\n", max_size=8))
def test_any_template_is_refused_or_holds_the_cell_whole(text, cell):
    try:
        prompt = Prompts(pd.DataFrame({"b": [cell]}), text + " {b}", {}).prompt(0).content
    except WorkbenchError as error:
        prompt = f"{error.cause.endswith('is no column.') and ' ' + cell}"
    assert prompt.endswith(" " + cell)
