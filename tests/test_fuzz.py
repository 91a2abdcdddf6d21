"""Our own parsers on arbitrary input. Templates, replies and media are fuzzed beside their other tests."""

import socket
from contextlib import suppress
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.engines.worker import messages
from workbench.engines.worker.channel import Channel, frame
from workbench.kernel_ext import magic, variables
from workbench.kernel_ext.commands import COMMANDS
from workbench.types.errors import InputError
from workbench.types.records import Report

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
    sent = [messages.Reported(Report(log=[text])) for text in texts]
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"".join(map(frame, sent))[:cut])
    channel = Channel(ours, messages.FromWorker)
    received = list(channel)
    channel.close()
    assert received == [
        each for at, each in enumerate(sent, 1) if sum(map(len, map(frame, sent[:at]))) <= cut
    ]
