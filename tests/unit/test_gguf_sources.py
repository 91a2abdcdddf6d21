"""Which GGUF files a source means."""

import pytest

import workbench
from tests.support.hubs import GGUF_FILES
from workbench.planning.sources import gguf_names, source


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, GGUF_FILES[5:6]),
        ("f16", GGUF_FILES[3:4]),
        ("IQ4_XS", GGUF_FILES[7:8]),
        ("UD-Q4_K_XL", GGUF_FILES[6:7]),
        ("Q8_0", GGUF_FILES[8:]),
        (GGUF_FILES[9], GGUF_FILES[8:]),
    ],
)
def test_a_tag_or_a_file_name_picks_one_model(wanted, expected):
    assert gguf_names.choose(GGUF_FILES, wanted, "repo") == expected


def test_a_model_made_with_an_imatrix_is_not_taken_for_one():
    names = ["imatrix.gguf", "m-Q4_0-imatrix.gguf", "m-fp16.gguf"]
    assert [gguf_names.choose(names, tag, "repo") for tag in ("Q4_0", "fp16")] == [names[1:2], names[2:]]


def test_a_speculative_draft_is_a_model_only_by_its_name_or_alone():
    names = ["m-MTP-Q8_0.gguf", "mtp-m-Q8_0.gguf", "draft/eagle3-m-Q8_0.gguf"]
    assert [gguf_names.choose(names, tag, "repo") for tag in (None, "Q8_0", names[1])] == [
        names[:1],
        names[:1],
        names[1:2],
    ]
    assert gguf_names.choose(["m-mtp-Q8_0.gguf", names[1]], None, "repo") == ["m-mtp-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        (
            GGUF_FILES,
            "Q4_K",
            "has no Q4_K. Name one after a colon: BF16, F16, Q4_K_M, UD-Q4_K_XL, Q8_0, IQ4_XS",
        ),
        (GGUF_FILES[:5], None, "has 2 GGUF models"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", "a-Q4_0.gguf, b-Q4_0.gguf"),
        (GGUF_FILES[:3], "F16", "has no GGUF model"),
    ],
)
def test_an_ambiguous_name_is_refused(names, wanted, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        gguf_names.choose(names, wanted, "repo")


@pytest.mark.parametrize(
    ("given", "normal", "name"),
    [
        ("org/M-GGUF:Q4_K_M", "org/M-GGUF:Q4_K_M", "M-GGUF:Q4_K_M"),
        ("hf.co/org/M-GGUF:Q4_K_M", "org/M-GGUF:Q4_K_M", "M-GGUF:Q4_K_M"),
        (
            "https://huggingface.co/org/M/resolve/main/a/m-Q8_0.gguf?download=true",
            "org/M:a/m-Q8_0.gguf",
            "m-Q8_0",
        ),
    ],
)
def test_spellings_of_a_hub_source(given, normal, name):
    assert (source.normalize(given), source.default_name(normal)) == (normal, name)
