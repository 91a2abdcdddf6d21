"""Our own parsers on arbitrary input. Templates, replies and media are fuzzed beside their other tests."""

import socket
from contextlib import suppress
from unittest import mock

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel, frame
from workbench.kernel_ext import magic, variables
from workbench.kernel_ext.commands import COMMANDS
from workbench.kernel_ext.launcher import Form
from workbench.types.errors import InputError
from workbench.types.records import EngineReport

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
        known = {command.argument, "api_key", "look_up", *(flag.name for flag in command.flags)}
        assert options.keys() <= known


@given(scraps)
def test_an_escaped_prompt_comes_back_as_it_was(text):
    assert variables.fill(variables.escape(text), {"x": 1}, lambda _: None) == text


@given(st.lists(st.text(), max_size=4), st.integers(0, 300))
def test_a_connection_cut_anywhere_gives_the_whole_messages_before_it(texts, cut):
    sent = [messages.Reported(EngineReport(log=[text])) for text in texts]
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"".join(map(frame, sent))[:cut])
    channel = Channel(ours, messages.FromServer)
    received = list(channel)
    channel.close()
    assert received == [
        each for at, each in enumerate(sent, 1) if sum(map(len, map(frame, sent[:at]))) <= cut
    ]


@given(st.lists(st.tuples(st.integers(4, 60), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_message_is_read_or_refused_in_the_one_way_that_its_readers_expect(changes):
    sent = bytearray(frame(messages.Reported(EngineReport(log=["Loading the weights, naïvely", "x" * 20]))))
    for at, byte in changes:
        sent[at] = byte
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(sent)
    channel = Channel(ours, messages.FromServer)
    with suppress(msgspec.DecodeError):
        [received] = channel
        assert isinstance(received, messages.FromServer)
    channel.close()


def test_the_control_panels_form_reads_json_as_the_magic_does():
    form = Form("org/model", flags="""--processor-kwargs '{"do_image_splitting": false}'""")
    _, by_magic = magic.LlmMagic(SHELL)._read(form.line.removeprefix("%llm "), None, {})
    assert form.arguments() == (by_magic.pop("source"), by_magic)
    assert by_magic == {"processor_kwargs": {"do_image_splitting": False}}
