"""These helpers plan for models and machines that the tests describe, and do not have."""

import sys
from itertools import pairwise
from unittest import mock

from msgspec.structs import replace

from workbench.engines import registry
from workbench.engines.external.server_engine import ServerLaunch
from workbench.planning import launch_planner
from workbench.planning.machine import hardware
from workbench.planning.sizing.sizes import make_plan
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Device, Hardware, ModelMetadata

GB = 10**9
THREE_B = ModelMetadata(
    num_parameters=3 * GB, stored_dtype="bfloat16", max_context=131_072, kv_values_per_token=50_000
)
TWENTY_B = replace(THREE_B, num_parameters=20 * GB, num_layers=40, num_heads=28, num_kv_heads=4)
_CARDS = tuple(Device(f"cuda:{n}", free * GB, True, 24 * GB) for n, free in enumerate((8, 24, 23, 24)))


def on_four_cards(folder, engine="transformers", metadata=TWENTY_B, **options):
    """Return the plan for a machine with four cards, one of which is in use."""
    with (
        mock.patch.object(hardware, "detect", return_value=Hardware(Device("cpu", 64 * GB), 16, _CARDS)),
        mock.patch.object(launch_planner.environments, "require", return_value=sys.executable),
        mock.patch.object(launch_planner, "read_metadata", return_value=metadata),
    ):
        return launch_planner.LaunchPlanner(str(folder), LaunchOptions(**options)).plan_for(engine)


def device_ids(plan):
    return [device.id for device in plan.devices]


def on_three_gpus(engine, folder, **options):
    """Return a server's flags and environment on a machine with three GPUs."""
    gpus = tuple(Device(f"cuda:{n}", free * GB, True, 80 * GB) for n, free in enumerate((10, 60, 70)))
    machine, asked = Hardware(Device("cpu", 64 * GB), 8, gpus), LaunchOptions(**options)
    checkpoint = Checkpoint("m", str(folder))
    return command_of(make_plan(checkpoint, THREE_B, machine, asked, registry.find(engine)))


def server_launch(plan, path):
    given = {"python": sys.executable, "name": "m", "port": 1234, "api_key": "KEY", "options": {}}
    return ServerLaunch(**given, path=path, folder=plan.checkpoint.path, _plan=plan)


def command_of(plan):
    """Return the flags of the plan's server, each with the word after it, and its environment."""
    launch = server_launch(plan, "/m")
    server = registry.find(plan.engine).server
    command = server.command(launch)
    assert "KEY" not in command
    return dict(pairwise([*command, ""])), server.environment(launch)


def planned(folder, engine="transformers", **options):
    """Return the plan with its files in place, as if the engine were installed."""
    with (
        mock.patch.object(hardware, "detect", return_value=Hardware(Device("cpu", 10**10), 2)),
        mock.patch.object(launch_planner.environments, "require", return_value=sys.executable),
    ):
        planner = launch_planner.LaunchPlanner(str(folder), LaunchOptions(**options))
        return planner.download(planner.plan_for(engine), lambda _: None)
