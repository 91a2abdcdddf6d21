"""A real model runs a real tool loop."""

import pytest

from tests.support import LARGE_MODELS


@pytest.fixture
def model(launch, tiny_folder):
    return launch(tiny_folder)


if LARGE_MODELS:

    def test_smollm2_completes_a_real_tool_loop(launch):
        def stock(product: str) -> int:
            """How many pieces of a product are in the warehouse."""
            return 4817 if "lamp" in product.lower() else 0

        model = launch("HuggingFaceTB/SmolLM2-1.7B-Instruct", in_kernel=None)
        reply = model.ask("How many lamps do we have in stock?", tools=[stock], run_tools=True, max_tokens=80)
        assert (reply.finish_reason, "4817" in reply.text.replace(",", "")) == ("stop", True), reply.messages
