"""Servers that we start: their flags, their start-up, and the end of all their processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import workbench
from tests.support import ROOT, eventually, is_gone, process_tree, servers
from workbench.engines import registry
from workbench.render.progress import ProgressBar

# It ignores SIGTERM, and leaves behind a grandchild in another session.
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("sleep 300 &", shell=True, start_new_session=True)
running = serve()
time.sleep(300)
"""
# It drops each request, and exits a moment after the first.
DYING = """
import os, threading, time
from tests.support.servers import _Handler
def drop(handler):
    print("KeyError: the scheduler lost it", flush=True)
    threading.Timer(2, os._exit, [1]).start()
    handler.close_connection = True
_Handler.do_POST = drop
running = serve()
time.sleep(300)
"""


def test_a_broken_entry_point_is_named_and_harms_no_other(launch_server, scripted_folder):
    assert {"broken", "script", "vllm"} <= set(registry.names())
    with pytest.raises(workbench.WorkbenchError, match=r"broken cannot be loaded .*Gone"):
        launch_server(scripted_folder, "broken")


def test_stop_ends_every_descendant(launch_server, scripted_folder):
    model = launch_server(scripted_folder, "script", engine_arg=STUBBORN)
    pids = process_tree(model.pid)
    assert len(pids) == 3
    model.stop()
    assert all(map(is_gone, pids))


def test_every_descendant_ends_with_a_killed_kernel(scripted_folder, tmp_path):
    code = (
        "import sys, time, workbench\n"
        "print(workbench.launch(sys.argv[1], engine='script', engine_arg=sys.argv[2]).pid, flush=True)\n"
        "time.sleep(60)"
    )
    paths = {"PYTHONPATH": f"{servers.write_package(tmp_path)}:{ROOT}", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", code, scripted_folder, STUBBORN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | paths) as kernel:
        pids = process_tree(int(kernel.stdout.readline()))
        assert list(tmp_path.glob("workbench-*"))
        kernel.kill()
    assert eventually(lambda: all(map(is_gone, pids)), seconds=5)
    assert not list(tmp_path.glob("workbench-*"))


def test_an_interrupt_while_it_starts_ends_it(launch_server, scripted_folder, monkeypatch):
    pids = []

    def interrupt(_, progress):
        pid = progress.stage == "Starting script" and workbench.get().pid  # told a moment after the stage
        if pid and len(found := process_tree(pid)) > 1:
            pids.extend(found)
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        launch_server(scripted_folder, "script", engine_arg="import time; time.sleep(300)")
    assert all(map(is_gone, pids))


def test_a_failed_start_shows_the_first_error_of_its_log(launch_server, scripted_folder):
    code = "print('(Worker) ERROR Value' + 'Error: No room for the cache.'); raise RuntimeError('See above')"
    with pytest.raises(
        workbench.WorkbenchError, match=r"status 1 while starting \(ValueError: No room for the cache\)"
    ):
        launch_server(scripted_folder, "script", engine_arg=code)
    assert "See above" in workbench.get().logs()


def test_a_server_that_dies_of_the_self_test_is_quoted(launch_server, scripted_folder):
    with pytest.raises(workbench.WorkbenchError, match=r"status 1 \(KeyError: the scheduler lost it\)"):
        launch_server(scripted_folder, "script", engine_arg=DYING)


def test_a_server_that_dies_later_is_started_again(launch_server, scripted_folder):
    model = launch_server(scripted_folder, "script", engine_arg=STUBBORN)
    pids = process_tree(model.pid)
    [server] = [pid for pid in pids[1:] if psutil.Process(pid).name() != "sleep"]
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: model.pid not in (None, pids[0]) and all(map(is_gone, pids)))
    assert model.ask("Hi").text == "Hi"
    assert "script was killed" in model._deployment.info.notes[0]


@pytest.mark.parametrize("argument", ["--host 0.0.0.0", "--hos=::", "--api_key=x", "--uds"])
def test_an_engine_argument_cannot_open_the_server_up(argument, launch_server, launch, scripted_folder):
    running = launch(scripted_folder)
    with pytest.raises(workbench.WorkbenchError, match="cannot be passed on"):
        launch_server(scripted_folder, "script", engine_arg=argument)
    assert running.status == "ready"
