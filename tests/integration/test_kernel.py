"""The tests' own kernel shows each output where a notebook would."""

from tests.support.kernel import Kernel

LATE_UPDATE = """
import threading
(thread := threading.Thread(target=card.update, args=[{"text/plain": "late"}], kwargs={"raw": True})).start()
thread.join()
display({"text/plain": "own"}, raw=True)
"""


def test_an_update_goes_to_the_cell_that_made_the_display():
    with Kernel() as kernel:
        first = kernel.ok("card = display({'text/plain': 'early'}, raw=True, display_id=True)")
        second = kernel.ok(LATE_UPDATE)
        third = kernel.ok("card.update({'text/plain': 'last'}, raw=True)")
    assert [bundle["text/plain"] for bundle in first.history] == ["early", "late", "last"]
    assert (first.text, second.text, len(second.history), third.outputs) == ("last", "own", 1, [])
