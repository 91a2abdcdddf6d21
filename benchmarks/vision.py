"""Questions about an image against the library's `generate`, and a text stream beside the encoder.

python -m benchmarks.vision
"""

import time
from collections.abc import Iterator

import torch
import transformers

import workbench
from benchmarks.results import Result, ratio_of, show
from tests.support import SMOL_VLM
from tests.support.drawing import noise
from tests.support.tiny_vision import user

_SETTINGS = {"size": {"longest_edge": 1024}}  # five tiles
_OPTIONS = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}
_QUESTIONS = ("Describe this picture.", "Which colours does it have?")


def measure() -> Iterator[Result]:
    model = workbench.launch(SMOL_VLM, device="cpu", processor_kwargs=_SETTINGS)
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    library = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)

    def pair(messages: list[object]) -> tuple[float, float]:
        started = time.perf_counter()
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=_SETTINGS,
        )
        library.generate(**inputs, max_new_tokens=32, min_new_tokens=32, do_sample=False)
        between = time.perf_counter()
        model.ask(messages, **_OPTIONS)
        return between - started, time.perf_counter() - between

    runs = [[pair([user(noise(seed, (640, 480)), question)]) for question in _QUESTIONS] for seed in range(3)]
    for title, pairs in zip(
        ("A new image", "A second question about it"), zip(*runs, strict=True), strict=True
    ):
        yield ratio_of(f"{title}, against `generate`", pairs, "{1:.1f} s against {0:.1f}")

    def speed() -> float:
        times = model.ask("Tell a story.", **_OPTIONS).tokens.time
        return (len(times) - 1) / (times.iloc[-1] - times.iloc[0])

    speeds = []
    for seed in range(3, 6):
        idle = speed()
        with model.stream("Well?", images=noise(seed, (640, 480))):
            speeds.append((speed(), idle))
        time.sleep(1)
    yield ratio_of(
        "A text stream while an image is encoded, against idle", speeds, "{:.0f} tokens/s against {:.0f}"
    )
    model.stop()


if __name__ == "__main__":
    show(measure())
