"""`map` on other libraries' tables, with messages, names and draws; and `split`."""

import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import faults
from tests.support.echo import answering
from workbench import WorkbenchError

ROWS = [{"text": "ab", "stars": 5}, {"text": "cd", "stars": None}, {"text": "é", "stars": 1}]


@pytest.mark.parametrize("form", [list, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_each_form_of_a_table_gives_the_same(model, form):
    with answering():
        result = model.map(form(ROWS), "<{text} {stars}>")
    assert result.answer.fillna("missing").tolist() == ["AB 5", "missing", "É 1"]


def test_a_template_of_messages_is_computed_once(model):
    examples = [
        ("system", "Rate it. " * 9),
        ("user", "Fine {{really}}"),
        ("assistant", "4"),
        ("user", "{text}"),
    ]
    template = [{"role": role, "content": content} for role, content in examples]
    prompt = faults.sent(lambda: model.map(ROWS, template, max_tokens=2))
    assert prompt.index("Fine {really}") < prompt.index("assistant\n4") < prompt.index("user\nab")
    assert (model.requests().query("origin == 'map'").cached_tokens > 100).sum() == 2


def test_named_answers_join_and_reuse_the_checkpoint(model, tmp_path):
    table, options, asked = pd.DataFrame(ROWS, index=[7, 8, 9]), {"checkpoint": tmp_path / "rows.db"}, []
    with answering(asked=asked):
        model.map(table, "<{text}>", **options)
        joined = table.join(
            [model.map(table, "<{text}>", name=name, **options) for name in ("loud", "again")]
        )
    assert len(asked) == 3
    assert list(joined)[2:5] == ["loud", "loud_error", "loud_finish_reason"]
    assert joined.again.tolist() == ["AB", "CD", "É"]


@pytest.mark.parametrize("seed", [None, 3])
def test_draws_are_independent_and_resume(model, tmp_path, seed):
    options = {"checkpoint": tmp_path / "rows.db", "max_tokens": 12, "seed": seed}
    few = model.map(["a", "b", "a"], "{item}", n=2, **options)
    more = model.map(["a", "b", "a"], "{item}", n=3, **options)
    assert more.index.names[-1] == "sample"
    assert more.answer.nunique() == 9
    assert set(few.answer) < set(more.answer)
    assert (model.requests().origin == "map").sum() == 9


def test_split_cuts_at_paragraphs_and_then_at_sentences(model):
    text = pd.Series({"doc": "One. Two.\n\nThree is\nlong. Four is longer. Five"})
    assert model.split(text, tokens=20).text["doc"].tolist() == [
        "One. Two.\n\n",
        "Three is\nlong. ",
        "Four is longer. Five",
    ]
    assert model.split("aa bb cc dd ee", tokens=9, overlap=3).text.tolist() == ["aa bb cc ", "cc dd ee"]
    again = model.split(model.split(pl.Series(["aa bb cc"]), tokens=6).text, tokens=3)
    assert list(again.reset_index())[1:3] == ["chunk", "subchunk"]
    with pytest.raises(WorkbenchError, match="overlap must be less"):
        model.split("a", tokens=3, overlap=3)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab .。\n\r雪😀", max_size=60), st.integers(4, 20))
def test_split_loses_no_text(model, text, limit):
    chunks = model.split(text, tokens=limit)
    assert "".join(chunks.text) == text
    assert chunks.tokens.tolist() == [len(chunk.encode()) for chunk in chunks.text]
    assert chunks.tokens.max() <= limit


def test_a_row_beyond_the_context_points_to_split(launch, scripted_folder):
    result = launch(scripted_folder, context=128).map(["a", "b" * 200], "{item}", max_tokens=2)
    assert "split" in result.error[1]
