"""The scripted engine keeps the Engine's contract in the kernel, in a worker and as replicas."""

import pytest

from tests.support.engine_contract import EngineContract, plan_of
from workbench.types.options import LaunchOptions

PLACES = {"in the kernel": {"in_kernel": True}, "in a worker": {}, "two replicas": {"replicas": 2}}


class TestScriptedEngine(EngineContract):
    @pytest.fixture(scope="class", params=PLACES)
    @classmethod
    def plan(cls, request, scripted_folder):
        options = LaunchOptions(name="tiny", engine="scripted", max_batch=2, **PLACES[request.param])
        return plan_of(scripted_folder, options)
