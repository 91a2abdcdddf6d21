"""The decoder turns bytes into text, and watches for stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from workbench.engines.text.decoder import ReplyDecoder


@given(
    st.text("ab é🦊", max_size=20),
    st.lists(st.text("ab é🦊", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 60)),
)
def test_a_reply_does_not_depend_on_where_its_tokens_end(text, stops, cuts):
    data, decoder, sent = text.encode(), ReplyDecoder(stops), ""
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(data)], strict=True):
        sent += "" if decoder.stopped_by else decoder.push(data[start:end])
    heads = [text[:end] for end in range(len(text) + 1)]
    stopped = [
        head.removesuffix(stop)
        for head in heads
        for stop in sorted(stops, key=len)[::-1]
        if head.endswith(stop)
    ]
    assert sent + decoder.flush() == (stopped[0] if stopped else text)
