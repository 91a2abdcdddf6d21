"""A table's template is filled from its cells."""

import datetime
import enum
import io
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.api.tasks.table.prompts import Prompts
from workbench.kernel_ext.variables import Variables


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
    assert Prompts(table, template, {}).messages(0)[0].content == expected


@given(st.text("{}ab ", max_size=12), st.text("{}ab\\$\n", max_size=8))
def test_any_template_is_refused_or_holds_the_cell_whole(text, cell):
    try:
        prompt = Prompts(pd.DataFrame({"b": [cell]}), text + " {b}", {}).messages(0)[0].content
    except WorkbenchError as error:
        prompt = f"{error.cause.endswith('is no column.') and ' ' + cell}"
    assert prompt.endswith(" " + cell)


def texts(table, template="{a}", look_up=None):
    prompts = Prompts(table, template, {}, look_up)
    return [
        prompts.messages(row)[-1].content for row in range(len(prompts)) if pd.notna(table.iloc[row]).all()
    ]


DAYS = pd.to_datetime(["2024-03-01", None])
LONG = np.arange(2000)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([2019, None, 2.5]), ["2019", "2.5"]),
        (pd.Series([0.1 + 0.2, 1e-5, -0.0, 1234567890123456.0]), ["0.3", "0.00001", "0", "1234567890123456"]),
        (pd.Series([1e300, np.inf]), ["1e+300", "inf"]),
        *((pd.Series([0.1, 3], dtype=d), ["0.1", "3"]) for d in ("float16", "Float32", "float32[pyarrow]")),
        (pd.Series([0.1, 3], dtype="float32").astype("category"), ["0.1", "3"]),
        (pd.Series([7, None], dtype="Sparse[float]"), ["7"]),
        *((pd.Series([2**60, None], dtype=d), [str(2**60)]) for d in ("Int64", "int64[pyarrow]")),
        *((pd.Series([True, None], dtype=d), ["True"]) for d in ("boolean", object)),
        (pd.Series([" 007 ", None], dtype="string"), [" 007 "]),
        (pd.Series(DAYS), ["2024-03-01"]),
        *((pd.Series(DAYS).astype(d), ["2024-03-01"]) for d in ("category", object, "timestamp[s][pyarrow]")),
        (pd.Series(DAYS.tz_localize("Europe/Oslo")), ["2024-03-01"]),
        (pd.Series(DAYS.to_period("M")), ["2024-03"]),
        (pd.Series([DAYS[0], DAYS[0] + pd.Timedelta("9h")]), ["2024-03-01 00:00:00", "2024-03-01 09:00:00"]),
        (pd.to_timedelta(["3D", "90min", "-1h", "25h", "0s", "1.5s"]).to_series(index=range(6)),
         ["3 days", "01:30:00", "-01:00:00", "1 day 01:00:00", "00:00:00", "00:00:01.5"]),
        (pd.Series(pd.cut([1], [0, 5])), ["(0, 5]"]),
        (pd.Series([Decimal("1E+3"), "é".encode(), datetime.time(9), enum.Enum("Mood", "GOOD").GOOD]),
         ["1000", "é", "09:00:00", "GOOD"]),
        (pd.Series([[np.float64(1.5), np.str_("a")], {1: LONG}]), ["[1.5, 'a']", str({1: LONG.tolist()})]),
        (pd.Series([np.array([LONG, LONG[:1]], dtype=object)]), [str([LONG.tolist(), [0]])]),
        (pd.Series([np.float32([0.1])]), ["[0.1]"]),
        (pd.Series([[("Paris", (0, 5))], [{"from": "a"}]]), ["[('Paris', (0, 5))]", "[{'from': 'a'}]"]),
        (pd.Series([2.0**60]), ["1.152921504606847e+18"]),
        (pd.Series([datetime.timedelta.max], dtype=object), [str(datetime.timedelta.max)]),
    ],
)  # fmt: skip
def test_a_cell_reads_as_a_spreadsheet_shows_it(column, expected):
    assert texts(column.to_frame("a")) == expected


@pytest.mark.parametrize(
    ("cell", "message"), [(b"\xe9", "not UTF-8"), (object(), "no text"), (iter("a"), "no text")]
)
def test_a_cell_without_a_text_is_refused(cell, message):
    with pytest.raises(WorkbenchError, match=message):
        Prompts([cell], "{item}", {}).messages(0)


@pytest.mark.parametrize(
    ("header", "typed"),
    [
        ("\ufeffReview ", "review"),
        ("\xef\xbb\xbfreview", "review"),
        ("Your comment\r\n(optional)", "Your comment (optional)"),
        ("Your comment\n(optional)", "Your comment\n(optional)"),
        ("CITY,\xa0STATE", "City, State"),
        ("What\u2019s wrong?", "What's wrong?"),
        ("Review Text", "review_text"),
        ("review", " review "),
        (("price", "net"), "price net"),
    ],
)
def test_a_header_matches_as_people_type_it(header, typed):
    assert texts(pd.DataFrame({"a": ["x"], header: ["y"]}), f"{{a}} {{{typed}}}") == ["x y"]


@pytest.mark.parametrize(
    ("file", "encoding", "template", "message"),
    [
        ("Review,REVIEW\na,b", "utf-8", "{review}", "could be the column 'Review' or 'REVIEW'"),
        ("id,Size (cm)\n1,a", "utf-8", "{id} {Size, cm}", "Did you mean Size"),
        ("id;review\n1;a", "utf-8", "{review}", "sep=';'"),
        ("id\treview\n1\ta", "utf-8", "{review}", r"sep='\\t'"),
        ("sep=,\nid,review\n1,a", "utf-8", "{review}", "skiprows=1"),
        ("Survey,\nMarch,\nid,review\n1,a", "utf-8", "{review}", "header=2"),
        ("id,qualité\n1,a", "latin-1", "{qualité}", "encoding='utf-8'"),
        ('id,"Q1: How was it, in all?"\n1,a', "utf-8", "{id} {Q1: How was it}", "Did you mean Q1: How"),
        ("id,review\n1,a", "utf-8", "{id} {{ review }}", "Write {review}"),
        ("id,review\n1,a", "utf-8", '{id} {row["review"]}', "which is no column"),
    ],
)
def test_a_name_that_matches_no_one_column_is_refused_with_the_cause(file, encoding, template, message):
    with pytest.raises(WorkbenchError, match=message):
        Prompts(pd.read_csv(io.BytesIO(file.encode()), encoding=encoding), template, {})


def test_a_template_fills_no_variable_into_code_and_guesses_between_none():
    table, variables = (
        pd.DataFrame({"a": ["x"], "Topic": ["y"]}),
        Variables({"key": "k", "topic": "t"}, print),
    )
    assert texts(table, 'f"{key} {a}" {key}', variables) == ['f"{key} x" k']
    with pytest.raises(WorkbenchError, match="nothing in a prompt is evaluated"):
        texts(table, "{a} {key:>9}", variables)
    with pytest.raises(WorkbenchError, match="column 'Topic' or the notebook's variable"):
        texts(table, "{topic}", variables)


def test_a_cell_of_messages_is_a_conversation_or_else_a_transcript():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for cell in (chat, np.array(chat)):
        messages = Prompts(pd.DataFrame({"a": [cell]}), "{a}\n", {}).messages(0)
        assert [{"role": message.role, "content": message.content} for message in messages] == chat
    assert Prompts([chat], "Rate: {item}", {}).messages(0)[0].content == "Rate: system: Be brief.\n\nuser: Hi"
    with pytest.raises(WorkbenchError, match="a role and a content"):
        Prompts([[{"from": "human", "value": "Hi"}]], "{item}", {}).messages(0)
