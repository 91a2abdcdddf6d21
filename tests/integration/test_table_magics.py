"""--over, in a real kernel."""

import pytest

from tests.support import eventually
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def kernel(scripted_folder):
    kernel = Kernel()
    kernel.ok(f"""
%load_ext workbench
import pandas as pd
from tests.support.echo import answering
%llm launch '{scripted_folder}' --engine scripted --in-kernel
df = pd.DataFrame({{"review": ["a", "{{topic}}"], "prix unité": [1, 2]}}, index=[7, 7])
review, topic = "a variable", "{{review}}"
""")
    yield kernel
    kernel.close()


def test_columns_win_over_variables_and_neither_is_filled_again(kernel):
    kernel.ok("(patch := answering(str)).start()")
    result = kernel.run("%%llm --over df --into result\n<{review}/{prix unité}/{topic}/{{topic}}>")
    line = kernel.run("other = %llm ask --over df.review <{item}?>")
    kernel.ok("patch.stop()")
    assert (result.error, result.stderr, line.error) == ("", "", "")
    assert kernel.value("result.answer.tolist()") == ["a/1/{review}/{topic}", "{topic}/2/{review}/{topic}"]
    assert kernel.value("other.answer.tolist()") == ["a?", "{topic}?"]
    assert "tiny: done, 2 of 2 rows" in result.text
    assert result.text.count("finish_reason") == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%llm --over df\n{reveiw}", "no column. Did you mean review?"),
        ("%%llm --over df --system {review}\n{review}", "Move it to the template"),
        ("%%llm --over dff\n{review}", "--over names no variable"),
        ("%%llm --checkpoint a.db\nHi", "--checkpoint is for a table"),
        ("%%llm --over df --compare a,b\n{review}", "no option compare for a table"),
    ],
)
def test_a_mistake_is_one_line(kernel, code, message):
    error = kernel.run(code).error
    assert message in error
    assert "Traceback" not in error


def test_an_interrupt_leaves_the_finished_rows_in_the_variable(kernel):
    kernel.ok("many = list(range(20_000))")
    result = kernel.run(
        "%%llm --over many --max-tokens 4 --into part\n{item}", interrupt_when=lambda text: "left" in text
    )
    assert result.error == "Interrupted."
    assert "cancelled" in result.text
    assert 0 < kernel.value("int(part.answer.notna().sum())") < kernel.value("len(part)") == 20_000


def test_a_background_job_frees_the_cell(kernel):
    result = kernel.ok("%%llm --over df --background --choices yes,no --probabilities --into job\n{review}")
    assert "tiny: " in result.text
    eventually(lambda: kernel.value("job.status") == "done")
    assert kernel.value("list(job.frame)") == ["answer", "p_yes", "p_no", "error", "finish_reason"]


def test_varied_values_may_be_variables(kernel):
    kernel.ok("%llm compare --vary system={review},{topic} --max-tokens 1 --into table Hi")
    assert kernel.value("table.system.tolist()") == ["a variable", "{review}"]
