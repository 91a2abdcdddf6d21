"""The channel between processes, on cut and damaged input."""

import socket
from contextlib import suppress

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from workbench.engines.rpc import messages
from workbench.engines.rpc.channel import Channel, frame
from workbench.types.records import EngineReport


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
