"""Several engines behind one name, on this machine and on Ray."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import workbench
from tests.support import EMBEDDER, ROOT, arriving_together, command, eventually, is_gone, servers
from tests.support.cluster import ray_cluster
from workbench.engines import factory
from workbench.engines.replicas.merger import Merger
from workbench.engines.replicas.router import Router
from workbench.engines.supervisor.engine_supervisor import EngineSupervisor
from workbench.engines.telemetry.store import Telemetry
from workbench.planning.launch_planner import LaunchPlanner
from workbench.types.errors import InputError, LaunchError, UnavailableError
from workbench.types.options import LaunchOptions
from workbench.types.records import EngineReport, EngineStatus, Gauges
from workbench.types.requests import CompletionRequest, EngineCommand

LETTERS = {"temperature": 0, "logit_bias": dict.fromkeys(range(66, 92), 50)}


@pytest.fixture
def replicated(launch, tiny_gguf):
    """On llama.cpp, whose workers start in a second."""
    servers.need("llama.cpp")
    return lambda **options: launch(tiny_gguf, **{"in_kernel": None, "replicas": 2} | options)


@pytest.fixture(scope="module")
def cluster():
    servers.need("ray")
    with ray_cluster(2) as started:
        yield started


def states(model):
    return [replica.engine_status.state for replica in model._deployment.replicas]


def asked(model):
    requests = model.requests()
    return requests[requests.origin != "trial"]


def test_a_prefix_draws_requests_until_its_replica_is_overloaded():
    router, (one, other) = Router(2, max_batch=8), (CompletionRequest(prompt=c * 200) for c in "ab")
    assert [router.choose(request, {0: 0, 1: 0}) for request in (one, other, other, one)] == [0, 1, 1, 0]
    assert [router.choose(one, loads) for loads in ({0: 2, 1: 0}, {0: 7, 1: 3}, {0: 3, 1: 0})] == [0, 0, 1]
    assert [router.choose(other, loads) for loads in ({0: 7, 1: 7}, {0: 7, 1: 8})] == [1, 0]
    router.reset(1, kv_tokens=48)
    for letter in "cd":  # the second pushes the first out of so small a cache
        router.choose(CompletionRequest(prompt=letter * 200), {1: 0})
    assert [router.choose(CompletionRequest(prompt=c * 200), {0: 0, 1: 1}) for c in "cd"] == [0, 1]


def test_replicas_share_the_work_and_look_like_one_model(replicated, launch, tiny_gguf, client, panels):
    model, single = replicated(name="pair"), launch(tiny_gguf)
    prompts = [f"{number} starts this prompt. " * 6 for number in range(4)]
    for _ in range(2):
        replies = [model.complete(prompt, max_tokens=6, **LETTERS) for prompt in prompts]
    assert [reply.text for reply in replies] == [
        single.complete(p, max_tokens=6, **LETTERS).text for p in prompts
    ]
    assert all(reply.usage.cached_tokens >= 128 for reply in replies)
    assert asked(model).engine_id.value_counts().to_dict() == {"replica 1": 4, "replica 2": 4}
    assert model.requests().number.is_unique
    assert model.steps().step.is_monotonic_increasing
    assert client.completions.create(model="pair", prompt="Hi", max_tokens=2).usage.completion_tokens == 2
    assert workbench.launch(tiny_gguf, name="pair", replicas=2, device="cpu") is model

    with arriving_together(model, 6):
        streams = [model.stream(str(number), max_tokens=3) for number in range(6)]
        panels.append(panel := workbench.dashboard("pair"))
        eventually(
            lambda: [row["waiting"] for row in command(panel, "watch", watching=True)["replicas"]] == [3, 3]
        )
        assert (panel._sent["tiles"]["waiting"], panel._sent["status"]) == (6, "paused")
    assert all(stream.reply.text is not None for stream in streams)
    pids = model._deployment.pids
    assert len(pids) == 2
    model.stop()
    assert all(map(is_gone, pids))


def test_a_death_moves_what_has_no_output_and_fails_what_has(replicated):
    model = replicated(max_batch=2)
    running = [model.stream(letter, ignore_eos=True, **LETTERS) for letter in "ab"]
    for stream in running:
        stream._events.read(1)
    model._deployment.send_command(EngineCommand.PAUSE)
    waiting = [model.stream(letter, max_tokens=3, **LETTERS) for letter in "cd"]
    eventually(lambda: len(asked(model)) == 4)
    victim, spared = model._deployment.pids
    lost = running.pop(asked(model).engine_id.tolist().index("replica 1"))
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(UnavailableError, match=r"Replica 1 was lost in mid-reply.*was killed"):
        _ = lost.reply
    assert model.status == "ready"
    running[0].cancel()
    model._deployment.send_command(EngineCommand.RESUME)
    assert [len(stream.reply.text) for stream in waiting] == [3, 3]
    requests = asked(model)
    assert sorted(requests.finish_reason) == ["cancelled", "error", "length", "length"]
    assert requests.engine_id[-2:].tolist() == ["replica 2"] * 2
    assert model.requests(texts=True).prompt.iloc[-2].count("user") == 1

    eventually(lambda: states(model) == ["ready"] * 2)
    assert model._deployment.pids[1] == spared
    for pid in model._deployment.pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: "ready" not in states(model))
    assert len(model.ask("Hi", max_tokens=2, **LETTERS).text) == 2  # it waits for the first that is back


def test_a_waiting_request_goes_to_the_first_that_is_back_and_a_launch_mends_the_rest(
    replicated, monkeypatch
):
    model, held, load = replicated(), threading.Event(), EngineSupervisor._load
    late = model._deployment._service._engine._replicas[1]

    def load_late(caretaker, *arguments):
        if caretaker is late:
            held.wait(60)
            raise LaunchError("It cannot come back.")
        load(caretaker, *arguments)

    monkeypatch.setattr(EngineSupervisor, "_load", load_late)
    for pid in model._deployment.pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: "ready" not in states(model))
    streams = [model.stream(letter, max_tokens=2, **LETTERS) for letter in "abcd"]
    assert [len(stream.reply.text) for stream in streams] == [2] * 4
    assert states(model) == ["ready", "restarting"]
    held.set()
    eventually(lambda: states(model) == ["ready", "failed"])
    assert states(replicated()) == ["ready"] * 2


def test_servers_metrics_add_up():
    merger = Merger(telemetry := Telemetry(), 2)
    for replica in (1, 0):
        reading = Gauges(time=5 - replica, running=2 + replica, kv_usage=replica / 2)
        merger.merge(replica, EngineReport(condition=EngineStatus("ready")))
        merger.merge(replica, EngineReport(gauges=[reading]))
    assert telemetry.snapshot().gauges[-1] == Gauges(time=5, running=5, kv_usage=0.25)


def test_an_exit_with_running_replicas_is_quiet(tiny_gguf):
    servers.need("llama.cpp")
    script = "import sys, workbench; workbench.launch(sys.argv[1], replicas=2)"
    ended = subprocess.run(
        [sys.executable, "-c", script, tiny_gguf], capture_output=True, text=True, check=True
    )
    assert "Traceback" not in ended.stderr


def test_an_embedding_model_has_replicas_and_each_its_share_of_the_cores(launch):
    model = launch(EMBEDDER, in_kernel=None, replicas=2)
    assert abs(model.embed("a") - model.embed("a")).max() < 1e-6
    assert asked(model).engine_id.nunique() == 2
    threads = {psutil.Process(pid).environ()["OMP_NUM_THREADS"] for pid in model._deployment.pids}
    assert threads == {str(max(1, LaunchPlanner(EMBEDDER, LaunchOptions()).choose()[0].num_threads // 2))}


def test_a_replica_that_cannot_load_fails_the_launch_and_leaves_nothing(
    replicated, tiny_gguf, tmp_path, launch
):
    (broken := tmp_path / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-8])
    before = set(psutil.Process().children())
    with pytest.raises(LaunchError):
        launch(broken, in_kernel=None, replicas=2)
    assert set(psutil.Process().children()) <= before
    with pytest.raises(InputError, match="Leave out --in-kernel"):
        replicated(in_kernel=True)


def test_killing_a_node_during_a_map_loses_and_repeats_no_row(cluster, replicated, launch, tiny_gguf):
    node = cluster.add_node(2)
    model = replicated(ray=cluster.address, threads=1, max_batch=8)
    assert [len(cluster.actors(each)) for each in cluster.nodes] == [1, 1]
    listening = (
        c for process in cluster.processes() for c in process.net_connections() if c.status == "LISTEN"
    )
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {"127.0.0.1"}
    rows, options = [f"{number} is this row." for number in range(400)], {"regex": "[a-z]{24}"}
    job = model.start_map(rows, "{item}", **options)
    eventually(lambda: job.num_done > 20, 60)
    cluster.kill(node)
    assert job.num_done < job.num_rows
    frame = job.wait()
    assert frame.error.isna().all()
    assert (
        frame.answer == launch(tiny_gguf, name="single").map(rows, "{item}", **options).answer
    ).mean() > 0.95
    assert (asked(model).finish_reason == "stop").sum() == len(rows)
    assert "has died, or its node has" in model.logs()
    eventually(lambda: states(model) == ["ready"] * 2, 90)
    assert len(cluster.actors()) == 2
    model.stop()
    eventually(lambda: not cluster.actors())


def test_actors_end_with_a_killed_kernel_that_never_imported_ray(cluster, tiny_gguf):
    servers.need("llama.cpp")
    script = "import sys, workbench; workbench.launch(sys.argv[1], ray=sys.argv[2])"
    script += "; print('ray' in sys.modules); input()"
    command = [sys.executable, "-u", "-c", script, tiny_gguf, cluster.address]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
    ) as kernel:
        assert (kernel.stdout.readline(), len(cluster.actors())) == ("False\n", 1)
        kernel.kill()
    eventually(lambda: not cluster.actors())


def test_a_hubs_model_on_ray_does_not_depend_on_the_kernels_copy(cluster, launch):
    model = launch(EMBEDDER, in_kernel=None, ray=cluster.address)
    before = model.embed("a")
    assert not model._deployment.plan.checkpoint.fingerprint
    model._deployment.send_command(EngineCommand.RESTART)
    assert abs(model.embed("a") - before).max() < 1e-6
    assert launch(EMBEDDER, in_kernel=None, ray=cluster.address) is model


def test_a_full_or_absent_cluster_is_not_waited_for(cluster, replicated, monkeypatch):
    replicated(ray=cluster.address, replicas=1, name="first")
    monkeypatch.setattr(factory, "RAY_TIMEOUT_S", 4)
    with pytest.raises(LaunchError, match="Other work holds the cluster: no node had 2 CPUs free"):
        replicated(ray=cluster.address, replicas=1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(LaunchError, match=r"No Ray cluster answers at 127\.0\.0\.1"):
            replicated(ray=f"127.0.0.1:{silent.getsockname()[1]}", replicas=1)


def test_what_a_cluster_lacks_is_named(cluster, replicated, tiny_gguf, tmp_path):
    with pytest.raises(LaunchError, match="room for 0 of the 1 replicas, with 1 CPU and 1 GPU each"):
        replicated(ray=cluster.address, replicas=1, device="cuda")

    own = shutil.copy(tiny_gguf, tmp_path / "only-here.gguf")
    plan, _ = LaunchPlanner(str(own), LaunchOptions(name="own", ray=cluster.address)).choose()
    own.unlink()
    engine = factory.start(plan, Telemetry())
    with pytest.raises(LaunchError, match=r"The Ray node .* does not have .*only-here\.gguf"):
        engine.loaded.result()
    engine.close()

    hide = "import sys; sys.modules['workbench'] = None"
    (tmp_path / "sitecustomize.py").write_text(hide)
    node = cluster.add_node(3, python_path=tmp_path)
    with pytest.raises(LaunchError, match=r"The Ray node .* cannot import Workbench.*on every node"):
        replicated(ray=cluster.address, replicas=1, threads=3)
    cluster.kill(node)
