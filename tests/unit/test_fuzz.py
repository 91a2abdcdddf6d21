"""Our own parsers on arbitrary input. Templates, replies and media are fuzzed beside their other tests."""

from contextlib import suppress
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.kernel_ext import magic, variables
from workbench.kernel_ext.commands import COMMANDS
from workbench.kernel_ext.launcher import Form
from workbench.types.errors import InputError

SHELL = mock.MagicMock(user_ns={"x": 1}, user_ns_hidden={})
PIECES = [
    *"\"'{}[]=,.:#\\?$-1 ",
    "--",
    "  ",
    "\t",
    "\u00a0",
    "{x}",
    "{x.real}",
    "x",
    "1e999",
    "null",
    '{"1": ',
]
scraps = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=6).map("".join)


@st.composite
def lines(draw):
    name = draw(st.sampled_from(list(COMMANDS)))
    flags = st.sampled_from([flag.spelling for flag in COMMANDS[name].flags] or ["--"])
    options = st.tuples(flags, st.sampled_from(" ="), scraps).map("".join)
    return " ".join([name, *draw(st.lists(options, max_size=3)), draw(scraps)])


@settings(max_examples=600)
@given(lines())
def test_any_magic_line_is_read_or_refused(line):
    reader = magic.LlmMagic(SHELL)
    with mock.patch.object(magic, "warn"), suppress(InputError):
        name, options = reader._read(line, None, {})
        command = COMMANDS[name]
        known = {
            command.argument,
            "api_key",
            "look_up",
            "filled",
            "notebook",
            *(flag.name for flag in command.flags),
        }
        assert options.keys() <= known


@given(scraps)
def test_an_escaped_prompt_comes_back_as_it_was(text):
    assert variables.Variables({"x": 1}, lambda _: None).fill(variables.escape(text)) == text


def test_the_control_panels_form_reads_json_as_the_magic_does():
    form = Form("org/model", flags="""--processor-kwargs '{"do_image_splitting": false}'""")
    _, by_magic = magic.LlmMagic(SHELL)._read(form.line.removeprefix("%llm "), None, {})
    assert form.arguments() == (by_magic.pop("source"), by_magic)
    assert by_magic == {"processor_kwargs": {"do_image_splitting": False}}
