"""Known failures are recognized in exceptions and in logs."""

import pytest

from tests.support import ROOT
from workbench.engines import diagnosis
from workbench.types.errors import LaunchError


@pytest.mark.parametrize("known", diagnosis.known_failures(), ids=lambda known: known.example[:30])
def test_each_known_failure_is_recognized_and_can_be_searched_for(known):
    for evidence in (
        RuntimeError(known.example),
        ["INFO starting", f"(Worker pid=1) \x1b[31m{known.example}"],
    ):
        error = diagnosis.diagnose(LaunchError, "Loading failed", evidence, "vllm")
        assert (error.cause, "{" in error.remedy) == (f"Loading failed: {known.cause}.", False)
        assert known.example in error.detail
    assert known.example in (ROOT / "docs" / "troubleshooting.md").read_text()


def test_warnings_are_no_cause_and_an_unknown_error_is_quoted():
    log = ["WARNING No module named 'flash_attn'", "ValueError: " + "x" * 999, "RuntimeError: See above."]
    error = diagnosis.diagnose(LaunchError, "vllm exited", log, "vllm")
    assert (error.cause, error.detail[:13], error.detail[-1]) == ("vllm exited.", "ValueError: x", "…")
