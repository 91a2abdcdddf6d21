"""A prompt's placeholders are filled from the notebook, whole, or refused. Code stays as it is typed."""

from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from workbench import WorkbenchError
from workbench.kernel_ext.variables import Variables

SCOPE = {
    "key": "SECRET",
    "review": "lamp",
    "docs": ["a", "b", "c"],
    "row": {"text": "t", "two words": SimpleNamespace(n=2)},
    "api_key": "0123456789abcdef",
    "settings": {"token": "0123456789abcdef"},
    "i": 1,
    "price": 2.5,
    "people": [{"role": "chair", "content": "Hi", "at": 1}, pd.Series({"name": "Ann"})],
    "batch": UserDict(ids=np.arange(1001)),
    "losses": [np.arange(1001)],
    "df": pd.DataFrame({"year": [2019, None]}),
}


def fill(text):
    return Variables(SCOPE, lambda _: None, in_prompts=True).fill(text)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("{docs[0]} {docs[-1]} {docs[i]} {docs[:2]}", "a c b ['a', 'b']"),
        ("""{row['text']} {row["two words"].n} {row[text]}""", "t 2 t"),
        ("{losses}", str([list(range(1001))])),
        ("{df}", 'year\n2019\n""'),
        ("{people}", str([{"role": "chair", "content": "Hi", "at": 1}, {"name": "Ann"}])),
        ("{batch}", str({"ids": list(range(1001))})),
        ("{df.year.iloc[0]}", "2019.0"),
        ("{{docs[0]}} {{len(docs)}} {{1}}", "{docs[0]} {len(docs)} {{1}}"),
        ("${price}, `{review}`, ```{review}```", "$2.5, `lamp`, ```lamp```"),
        ("It isn't {review}, the chef's {review}'s.", "It isn't lamp, the chef's lamp's."),
        ('Is "{review}" of "{review}"?', 'Is "lamp" of "lamp"?'),
        ("A: ```{review}```\n{review}, B: ```{review}```", "A: ```lamp```\nlamp, B: ```lamp```"),
        ("Je t'envoie {review} pour l'analyse", "Je t'envoie lamp pour l'analyse"),
        ("Check this:\n{api_key}", "Check this:\n0123456789abcdef"),
        ("```\n  {review}\n```\n{review}", "```\n  lamp\n```\nlamp"),
        ('f"""\n{review}\n{key}!"""', 'f"""\nlamp\n{key}!"""'),
    ],
)
def test_a_placeholder_is_filled_whole(typed, expected):
    assert fill(typed) == expected


@pytest.mark.parametrize(
    "code",
    [
        "```python\nx = {key}\nprint({reveiw}, {{key}})\n```",
        "Why? ```js\r\nx = {key}\r\n```",
        "  ~~~\nx = {key}",
        "````\n```\nx = {key}\n```\n````",
        """get(f"Bearer {key}", rf'\\d{key}', F"\\"{key}", t"{key}")""",
        '"Bearer {key}".format(key=key)',
        'x = f"{row["text"]}: Bearer {key}"',
        '("""\nBearer {key}\n"""\n .format(key=key))',
        'format!("Bearer {key}"); puts "#{key}"',
        "Fix: ```python\nx = {key}",
        "- ~~~\n  x = {key}",
        "`Bearer {api_key}` <Chat key={settings['token']} />",
        'int main(){printf("%d", i);} function(){return(i)} {i(t) : t>0} {f(i)} {i+1} {i:1}',
        'curl -H "Authorization: Bearer ${key}"',
        'var header = $"Bearer {key}";',
        r"\boxed{key} \frac{i}{key} x^{i}",
        '{"key": 1} {key, i} {key: 1} {unknown} {f(y)}',
    ],
)
def test_code_stays_as_typed(code):
    assert fill(code) == code


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("{reveiw}", "Did you mean review?"),
        ("{Review.title}", "Did you mean review?"),
        ("{docs[9]}", r"fails at \[9\] \(IndexError\)"),
        ("{row.text}", r"fails at \.text"),
        ("{review.upper}", "has no text"),
        ("{df.head()}", "nothing in a prompt is evaluated"),
        ("{len(docs)}", "nothing in a prompt is evaluated"),
        ("{df[['year']]}", "nothing in a prompt is evaluated"),
        ("{price:.2f}", "nothing in a prompt is evaluated"),
        ("{ review }", "Did you mean review?"),
        ("{price:.2}", "nothing in a prompt is evaluated"),
        ("{i:03}", "nothing in a prompt is evaluated"),
        ("{review:%Y-%m-%d}", "nothing in a prompt is evaluated"),
        ('{", ".join(docs)}', "nothing in a prompt is evaluated"),
        ("{review!r}", "nothing in a prompt is evaluated"),
    ],
)
def test_what_plainly_means_a_variable_is_never_sent_as_text(typed, message):
    with pytest.raises(WorkbenchError, match=message):
        fill(typed)
