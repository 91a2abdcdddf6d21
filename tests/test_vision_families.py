"""Vision models whose processors need torchvision."""

import numpy as np
import pytest

from tests.support import tiny_vision
from tests.support.drawing import film, noise
from tests.support.tiny_vision import GREEDY, user
from workbench.api.media import to_media
from workbench.engines.media import videos

pytestmark = pytest.mark.second_environment


@pytest.mark.parametrize(
    ("family", "cache"),
    {"qwen2.5-vl": "paged", "qwen3-vl": "paged", "qwen3.5": "native", "minicpm-v": "native"}.items(),
)
def test_pictures_and_videos_equal_generate(launch, tmp_path, family, cache):
    pytest.importorskip("torchvision")
    model, library = tiny_vision.check_every_way(launch, tiny_vision.save(family, tmp_path), cache)

    file = film([noise(seed) for seed in range(29)])
    frames = videos.sample(to_media(file, "video", "it"), 8).frames
    times = {"total_num_frames": 29, "fps": 10.0, "duration": 2.9, "frames_indices": list(range(0, 29, 4))}
    reply = model.ask("What happens?", images=noise(1), videos=file, max_tokens=8, **GREEDY)
    messages = [user(noise(1), list(map(np.asarray, frames)), "What happens?")]
    library.check(messages, reply, do_sample_frames=False, video_metadata=[times])
