"""The panels' scripts, as they are bundled."""

import re
from collections import Counter

import pytest

from tests.support import ROOT
from workbench.widgets import assets

_DECLARED = re.compile(r"^(?:export )?(?:async )?(?:function|class|const|let) (\w+)", re.MULTILINE)


@pytest.mark.parametrize("entry", sorted(path.name for path in ROOT.glob("workbench/widgets/static/*.js")))
def test_no_two_modules_of_a_bundle_declare_one_name(entry):
    counts = Counter(_DECLARED.findall(assets.script(entry)))
    assert [name for name, count in counts.items() if count > 1] == []
