"""The package's public names and typed arguments."""

from typing import get_type_hints

import workbench
from workbench.api.inputs.arguments import LaunchArguments, SamplingOptions
from workbench.types.options import LaunchOptions, Sampling


def test_each_public_name_can_be_imported():
    assert [getattr(workbench, name).__name__ for name in workbench.__all__] == workbench.__all__


def test_the_typed_arguments_are_the_checked_options():
    assert tuple(get_type_hints(SamplingOptions)) == Sampling.__struct_fields__
    assert tuple(get_type_hints(LaunchArguments)) == (*LaunchOptions.__struct_fields__, "tokenizer")
