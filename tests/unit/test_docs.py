"""The manual against the code."""

import re

import pytest

from tests.support import ROOT
from tests.support.reference import reference
from tests.support.surface import surface
from workbench import __main__ as terminal
from workbench.api.inputs import conversation
from workbench.kernel_ext.commands import COMMANDS
from workbench.kernel_ext.flags import Words, parse

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MANUAL = "".join(page.read_text() for page in PAGES if page.name != "flags.md")


def test_the_reference_has_each_command():
    listed = re.findall(r"^\| `%llm(?:`, `%llm)? (\w+)", (ROOT / "docs/magics.md").read_text(), re.MULTILINE)
    assert set(listed) == set(COMMANDS)


def test_the_flags_page_is_the_parsers():
    written = (ROOT / "docs/flags.md").read_text()
    assert written == reference(), "Run: python -m tests.support.reference > docs/flags.md"


def test_each_flag_argument_and_route_is_in_the_manual():
    words = set(re.findall(r"\w+", MANUAL.replace("-", "_").replace("__", " ")))
    flags = [flag for command in COMMANDS.values() for flag in command.flags]
    missing = {flag.spelling for flag in flags if flag.name not in words and flag.spelling not in MANUAL}
    missing |= {line for line in surface() if line.endswith("=") and line[:-1].split()[1] not in words}
    missing |= {
        line for line in surface() if " /" in line and line.split()[1].partition("/{")[0] not in MANUAL
    }
    assert not missing


def test_each_magic_in_an_example_parses():
    examples = "".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    lines = re.findall(r"^(?:\w+ = )?(%%?)llm (.+)", examples, re.MULTILINE)
    assert len(lines) > 30
    for percent, line in lines:
        words = Words(line)
        command = COMMANDS["ask" if percent == "%%" else words.take()]
        arguments, _ = parse(words, command.flags, ends_in_text=command.argument == "prompt")
        assert len(arguments) <= bool(command.argument and percent == "%"), line


def test_each_command_line_names_a_module_and_its_flags():
    lines = re.findall(r"^python -m (\S+)(.*)", MANUAL, re.MULTILINE)
    assert len(lines) > 5
    for module, rest in lines:
        if module == "workbench":
            assert parse(Words(rest), terminal._FLAGS)[0][0] in ("serve", "check")
        else:
            path = ROOT / module.replace(".", "/")
            source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
            assert all(f'"{flag}"' in source for flag in re.findall(r"--[\w-]+", rest))


def test_the_conversation_file_loads():
    [example] = re.findall(r'```json\n(\{"format": "workbench-conversation".*?)```', MANUAL, re.DOTALL)
    assert "Hi" in repr(conversation.parse(example, "the manual"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, (
                link
            )
