"""The flags of every plan for a GPU pass the server's own argument parser and config checks.

The published builds take gigabytes, so these tests exist only if a variable names an interpreter with one.
"""

import json
import os
import subprocess
from itertools import product

import pytest

from tests.support import ROOT, described_models, tiny
from tests.support.described_machines import EVERYTHING, MACHINES, on
from tests.support.plans import server_launch
from workbench.engines import registry
from workbench.engines.text.tool_formats import FORMATS
from workbench.planning.launch_planner import LaunchPlanner
from workbench.types.errors import WorkbenchError
from workbench.types.options import LaunchOptions

PYTHONS = {
    server: python
    for server, name in (("vllm", "WORKBENCH_VLLM_CUDA_PYTHON"), ("sglang", "WORKBENCH_SGLANG_PYTHON"))
    if (python := os.environ.get(name))
}
OPTIONS = [
    {"quantize": "8bit"},
    {"quantize": "4bit"},
    {"context": 4096, "max_batch": 3, "max_step_tokens": 512, "prefix_cache": False},
    {"tensor_parallel": 2},
    *({"tool_format": name} for name in FORMATS),
]


def cases(server, folder):
    """Yield a case for each launch that the plan accepts."""
    (tokenizer := tiny.byte_tokenizer()).add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)  # vLLM looks its reasoning parser's tokens up
    gpus = ("Kaggle 2 T4", "L4", "A100", "H100")
    launches = [
        *product(gpus, described_models.CONFIGS, described_models.FORMATS, [{}]),
        *product(["Kaggle 2 T4", "H100"], ["dense"], ["16 bits"], OPTIONS),
    ]
    for machine, kind, stored, options in launches:
        source = described_models.save(kind, stored, folder / kind / stored)
        with on(MACHINES[machine], EVERYTHING):
            try:
                plan = LaunchPlanner(str(source), LaunchOptions(**options)).plan_for(server)
            except WorkbenchError:
                continue
        command = registry.find(server).server.command(server_launch(plan, str(source)))
        command += ["--tokenizer", str(folder)] if server == "vllm" else []
        yield vars(MACHINES[machine].cards[0]) | {
            "arguments": command[4:],
            "label": (machine, kind, stored, options),
        }


if PYTHONS:

    @pytest.mark.timeout(1800)
    @pytest.mark.parametrize("server", PYTHONS)
    def test_the_server_takes_the_flags_of_every_plan(server, tmp_path):
        good = list(cases(server, tmp_path))
        bad = good[0] | {"arguments": [*good[0]["arguments"], "--tool-call-parser", "no-such-parser"]}
        (path := tmp_path / "cases.json").write_text(json.dumps([bad, *good]))
        quiet = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        program = ROOT / "tests" / "support" / "server_configs.py"
        subprocess.run([PYTHONS[server], "-P", program, server, path], env=os.environ | quiet, check=True)
        of_bad, *errors = json.loads(path.read_text())
        assert [(case["label"], error) for case, error in zip(good, errors, strict=True) if error] == []
        assert (of_bad is not None, len(good) > 50) == (True, True)
