"""Force tokens, delays and faults on a model that runs in this process."""

import json
import threading
import time
from contextlib import contextmanager
from unittest import mock

from tests.support import tiny
from workbench.engines.batching.runner import Sampled
from workbench.engines.runners.transformers import runner


def script(text, tokenizer=None, *, delay=0, per_step=1):
    """A patch under which every reply is `text` and then the end token, through the real output path."""
    token_ids = [*(tokenizer or tiny.byte_tokenizer()).encode(text), tiny.END]

    def run(_runner, chunks):
        time.sleep(delay)
        starts = [chunk.sequence.num_output_tokens for chunk in chunks]
        return [
            [Sampled(token_id) for token_id in token_ids[at : at + per_step] if chunk.logit_positions]
            for chunk, at in zip(chunks, starts, strict=True)
        ]

    return mock.patch.object(runner.TransformersRunner, "run", run)


@contextmanager
def frozen():
    """Steps wait until the block ends."""
    thaw, real = threading.Event(), runner.TransformersRunner.run

    def run(self, chunks):
        thaw.wait()
        return real(self, chunks)

    with mock.patch.object(runner.TransformersRunner, "run", run):
        try:
            yield
        finally:
            thaw.set()


def spy_on_prompts(prompts):
    """A patch that appends each prompt, as the tiny model gets it, to `prompts`."""
    tokenizer, real = tiny.byte_tokenizer(), runner.TransformersRunner.run

    def run(self, chunks):
        prompts.extend(
            tokenizer.decode(chunk.sequence.token_ids)
            for chunk in chunks
            if chunk.logit_positions and not chunk.sequence.num_output_tokens
        )
        return real(self, chunks)

    return mock.patch.object(runner.TransformersRunner, "run", run)


def replies(*texts, tokenizer=None, delay=0):
    """As `script`, with the next text for each new request."""
    remaining, scripts = iter(texts), {}

    def run(_runner, chunks):
        time.sleep(delay)
        for chunk in chunks:
            if chunk.sequence.id not in scripts:
                scripts[chunk.sequence.id] = [
                    *(tokenizer or tiny.byte_tokenizer()).encode(next(remaining)),
                    tiny.END,
                ]
        return [
            [Sampled(scripts[chunk.sequence.id][chunk.sequence.num_output_tokens])] * chunk.samples
            for chunk in chunks
        ]

    return mock.patch.object(runner.TransformersRunner, "run", run)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
