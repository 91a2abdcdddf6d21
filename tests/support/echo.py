"""This patch makes a model in this process answer by a function of its prompt."""

import re
from unittest import mock

from tests.support.byte_tokenizer import END, ByteTokenizer
from tests.support.scripted_runner import ScriptedRunner
from workbench.engines.batching.runner import Sampled


def answering(answer=str.upper, asked=None):
    """`answer` gets what stands in the prompt between < and >, and `asked` collects that."""
    tokenizer, scripts = ByteTokenizer(), {}

    def script(sequence):
        if sequence.id not in scripts:
            prompt = tokenizer.decode(sequence.token_ids, skip_special_tokens=True)
            question = re.search("<(.*)>", prompt, re.DOTALL)[1]
            if asked is not None:
                asked.append(question)
            scripts[sequence.id] = [*tokenizer.encode(answer(question)), END]
        return scripts[sequence.id]

    def run(_runner, chunks):
        return [
            [Sampled(script(c.sequence)[c.sequence.num_output_tokens])] if c.samples else [] for c in chunks
        ]

    return mock.patch.object(ScriptedRunner, "run", run)
