"""The records of the real runners add up."""

import pytest

import workbench
from tests.support import servers
from tests.support.records import RecordsContract, crowd


class TestRecords(RecordsContract):
    @pytest.fixture(scope="class", params=["transformers", "llama.cpp"])
    @classmethod
    def crowded(cls, request, tiny_folder, tiny_gguf):
        servers.need(request.param)
        source = tiny_folder if request.param == "transformers" else tiny_gguf
        model = workbench.launch(source, in_kernel=True, device="cpu", kv_tokens=320)
        crowd(model)
        yield model
        model.stop()
