"""Conversations in cells, the notebook as context, and `%llm fix`, in a real kernel."""

import pytest

from tests.support import HOSTILE


@pytest.fixture(scope="module")
def kernel(bare_kernel, scripted_folder):
    bare_kernel.ok(f"""from tests.support import faults
model = %llm launch '{scripted_folder}' --engine scripted --in-kernel --context 2048""")
    return bare_kernel


def turn(text, flags=""):
    return f"%%llm --chat notes --max-tokens 20 {flags}\n{text}"


def questions(kernel):
    return kernel.value("[own['content'] for own in notes if own['role'] != 'assistant']")


def last_prompt(kernel):
    return kernel.value("model.requests(texts=True).prompt.iloc[-1]")


def test_a_cell_replaces_its_own_turn_and_run_all_gives_the_same(kernel):
    cells = {"a": turn("One", "--system Brief"), "b": turn("Two"), "c": turn("Two")}
    kernel.ok("notes = []")
    wholes = []
    for _ in range(2):
        for cell_id, cell in cells.items():
            kernel.ok(cell, cell_id)
        wholes.append(kernel.value("notes"))
    assert wholes[0] == wholes[1]
    assert questions(kernel) == ["Brief", "One", "Two", "Two"]
    assert kernel.value("int(model.requests().cached_tokens.iloc[-1])") >= 64
    kernel.ok(turn("Edited"), "b")
    assert questions(kernel) == ["Brief", "One", "Edited"]
    kernel.ok("model.ask([*notes, {'role': 'user', 'content': 'More'}], max_tokens=1)")
    assert "Edited" in last_prompt(kernel)
    assert kernel.value("workbench.chat(load=notes).messages[-2]['content']") == "Edited"
    kernel.ok(turn("Anew"), "a")
    assert questions(kernel) == ["Anew"]


def test_without_an_id_a_cell_is_known_by_its_source(kernel):
    kernel.ok("notes = [{'role': 'system', 'content': 'Mine'}]")
    for text in ("One", "Two", "One"):
        kernel.ok(turn(text))
    assert questions(kernel) == ["Mine", "One"]
    kernel.ok("for _ in range(2):\n    %llm ask --chat notes --max-tokens 2 Loop")
    assert questions(kernel) == ["Mine", "One", "Loop", "Loop"]


def test_a_failed_or_interrupted_turn_loses_nothing(kernel):
    kernel.ok("notes = []")
    kernel.ok(turn("One"), "a")
    kernel.ok(turn("Two"), "b")
    whole = kernel.value("notes")
    assert "context" in kernel.run(turn("x" * 3000), cell_id="a").error
    kernel.ok("(slow := faults.script('word ' * 200, delay=0.02)).start()")
    kernel.run("%%llm --chat notes\nSlowly", lambda text: "word" in text, cell_id="a")
    kernel.ok("slow.stop()")
    assert kernel.value("notes") == whole


@pytest.mark.parametrize("value", ["'text'", "[1, 2]", "[{'rating': 5}]", "['a', 'b']"])
def test_a_variable_that_is_no_conversation_is_left_alone(kernel, value):
    kernel.ok(f"notes = {value}")
    assert "notes is not a conversation" in kernel.run(turn("Hi")).error
    assert kernel.value(f"notes == {value}")


def test_cells_are_sent_only_when_asked_for_and_what_was_cut_is_said(kernel):
    number = kernel.value("len(In)")
    kernel.ok("print('prin' + 'ted')\n6 * 7")
    kernel.ok("print('start', 'long ' * 3000, 'e' + 'nd')")
    kernel.ok("%llm ask --max-tokens 2 Why?")
    assert "printed" not in last_prompt(kernel)
    shown = kernel.ok(f"%llm ask --max-tokens 2 --cells {number}-{number + 1} Why?")
    assert all(
        part in last_prompt(kernel) for part in ("6 * 7", "printed\n42", "left out", "long  end", "Why?")
    )
    assert f"Cut to fit the context: Output of cell {number + 1}" in shown.text
    assert "printed" in shown.outputs[0]["text/html"]
    assert "No earlier cell has the number 999" in kernel.run("%llm ask --cells 999 Why?").error
    assert "such as 3,5-7" in kernel.run("%llm ask --cells 7-5 Why?").error


def test_fix_describes_the_error_and_runs_nothing(kernel):
    kernel.ok("import pandas as pd\nsales = pd.DataFrame({'Price': [987654]})\nunrelated = [1]")
    kernel.run(f"sales['price'].sum()  # {HOSTILE!r}")
    kernel.ok("(reply := faults.script('```python\\nhas_run = True\\n```')).start()")
    shown = [kernel.ok("%llm fix") for _ in range(2)][-1]
    kernel.ok("reply.stop()")
    prompt, html = last_prompt(kernel), "".join(output["text/html"] for output in shown.outputs)
    assert "KeyError: 'price'" in prompt
    assert "shape (1, 1), columns 'Price' (int64)" in prompt
    assert "987654" not in prompt
    assert "unrelated" not in prompt
    assert ">Copy</button>" in html
    assert HOSTILE not in html
    assert not kernel.value("'has_run' in globals()")
    kernel.run("if True print(1)")
    kernel.ok("%llm fix --max-tokens 2")
    assert "SyntaxError" in last_prompt(kernel)


def test_the_magic_evaluates(kernel):
    kernel.ok("rows, prompts = [{'text': 'a', 'label': 'yes'}], {'one': '{text}', 'two': '{text}?'}")
    shown = kernel.ok(
        "%llm evaluate --over rows --prompts prompts --gold label --choices yes,no --into result"
    )
    assert "cannot tell" in shown.text
    assert kernel.value("list(result.summary.prompt)") == ["one", "two"]


def test_only_keys_are_left_out_and_a_mistyped_fix_keeps_the_error(kernel):
    kernel.run(f"hf_tokenizer_output_dir = 'task-classification-results-2024.csv', 'hf_{'a1' * 17}'\n1 / 0")
    assert kernel.run("%%llm fix --wrong\nWhy?").error
    kernel.ok("%llm fix --max-tokens 2")
    assert "hf_tokenizer_output_dir = 'task-classification-results-2024.csv', '[a key]'" in last_prompt(
        kernel
    )


def test_the_table_magic_takes_a_name_and_draws(kernel):
    kernel.ok(
        "rows = [{'text': 'a'}]\n%llm ask --over rows --name mood --n 2 --max-tokens 2 --into moods {text}"
    )
    assert kernel.value("len(moods.mood)") == 2
