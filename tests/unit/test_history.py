"""The telemetry's history of the KV cache."""

from workbench.engines.telemetry import history
from workbench.types.records import Block


def test_the_past_of_the_cache_is_bounded():
    blocks = history.BlockHistory(max_changes=3)
    for at in range(1, 7):
        blocks.change({0: Block("owned", str(at))}, at)
    assert [(found := blocks.at(at)) and found[0].owner for at in (2, 3, 5, 9)] == [None, "3", "5", "6"]
