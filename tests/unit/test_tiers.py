"""The quick tiers stay light, and no test module leans on another."""

import re

from tests.support import ROOT

TESTS = ROOT / "tests"


def imported_by(path):
    """Return what a file imports at its top level. `from a import b` counts as both a and a.b."""
    found = re.findall(
        r"^(?:import ([\w.]+)|from ([\w.]+) import (\([^)]*|.*))", path.read_text(), re.MULTILINE
    )
    names = {whole or package for whole, package, _ in found}
    return names | {f"{package}.{name}" for _, package, rest in found for name in re.findall(r"\w+", rest)}


def test_the_unit_and_integration_tests_import_no_ml_library():
    paths, seen = [TESTS / "conftest.py", *TESTS.glob("unit/*.py"), *TESTS.glob("integration/*.py")], set()
    while paths:
        for name in imported_by(path := paths.pop()) - seen:
            assert name.partition(".")[0] not in ("torch", "transformers", "peft", "llama_cpp", "mlx"), path
            seen.add(name)
            paths += filter(lambda file: file.exists(), [ROOT / f"{name.replace('.', '/')}.py"])
    assert "workbench.engines.batching.core" in seen


def test_no_test_module_is_imported():
    pattern = re.compile(r"\btests\.(unit|integration|models|e2e)\b")
    assert [path for path in TESTS.rglob("*.py") if pattern.search(path.read_text())] == []
