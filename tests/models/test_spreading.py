"""One model over several cards or machines."""

import os
import signal

import psutil
import pytest

from tests.support import eventually, is_gone, servers, tiny
from tests.support.library import Library, check_every_schedule, prompt_of, run
from tests.support.plans import GB, on_four_cards
from workbench.engines.runners.transformers.loading import weights
from workbench.types.errors import InputError, LaunchError


def test_transformers_is_told_how_much_each_card_has(tiny_folder):
    spread = on_four_cards(tiny_folder)
    assert weights._placement(spread) == {"device_map": "balanced", "max_memory": {1: 24 * GB, 3: 24 * GB}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    servers.need("mlx")
    return tiny.save("qwen2", tmp_path_factory.mktemp("qwen"), sizes={"num_hidden_layers": 3})


def test_a_pipeline_of_two_ranks_gives_one_ranks_tokens_and_outlives_a_lost_host(launch, qwen):
    sizes = {"kv_tokens": 272, "max_step_tokens": 64}
    model, library = launch(qwen, in_kernel=None, hosts=["127.0.0.1"] * 2, **sizes), Library(qwen, "eager")
    check_every_schedule(model, library, 40, shares_prefixes=True)
    single, prompts = launch(qwen, name="single", engine="mlx"), [prompt_of(9, seed) for seed in range(3)]
    replies = [[reply.token_ids for reply in run(each, library, prompts, 12)] for each in (model, single)]
    assert replies[0] == replies[1]
    assert model._deployment.info.weights_bytes < single._deployment.info.weights_bytes

    [follower], leader = psutil.Process(model.pid).children(), model.pid
    follower.send_signal(signal.SIGKILL)
    eventually(lambda: model.pid not in (None, leader) and model.status == "ready", 90)
    assert "the host 127.0.0.1 was lost" in model.logs()
    [follower] = psutil.Process(model.pid).children()
    model.stop()
    eventually(lambda: is_gone(follower.pid))


def test_a_host_that_cannot_take_part_is_named(launch, qwen, tmp_path, monkeypatch):
    (ssh := tmp_path / "ssh").write_text(
        '#!/bin/sh\necho "$5: Permission denied (publickey)." >&2; exit 255\n'
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(LaunchError, match=r"host 127.0.0.2 cannot take part \(127.0.0.2: Permission denied"):
        launch(qwen, in_kernel=None, hosts="127.0.0.1,127.0.0.2")
    for hosts, message in [
        ("studio.local,mini.local", "IPv4 addresses"),
        ("127.0.0.1," * 3 + "127.0.0.1", "too few"),
    ]:
        with pytest.raises(InputError, match=message):
            launch(qwen, in_kernel=None, hosts=hosts)
