import shutil
from functools import partial

import pytest


@pytest.fixture
def launch(launch):
    """In this tier, a launch takes the scripted engine by default."""
    return partial(launch, engine="scripted")


@pytest.fixture
def model(launch, scripted_folder):
    """This is a scripted model called "tiny", in this process, which the test may harm."""
    return launch(scripted_folder)


@pytest.fixture
def folder(scripted_folder, tmp_path):
    """This is a copy of the scripted model, which the test may change."""
    return shutil.copytree(scripted_folder, tmp_path / "my modèl")
