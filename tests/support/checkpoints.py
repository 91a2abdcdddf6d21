"""These helpers fetch, read and damage a model's files."""

import json

from workbench.planning.launch_planner import LaunchPlanner
from workbench.planning.sources.source import Source
from workbench.types.options import LaunchOptions


def fetch(source, on_progress=lambda _: None):
    return Source(str(source)).files().download(on_progress)


def metadata_of(source):
    return LaunchPlanner(str(source), LaunchOptions()).metadata


def edit_weights(folder, edit, name="model.safetensors"):
    from safetensors.torch import load_file, save_file  # It imports torch.

    tensors = load_file(folder / name)
    edit(tensors)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "next.tmp")
    (folder / "next.tmp").replace(folder / name)


def edit_config(folder, without=(), file="config.json", **changes):
    path = folder / file
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in without}))
