"""The scripted runner makes up its logits. The scheduler, the paged cache and the sampler are the real ones.

`faults` and `echo` force a given reply on it.
"""

import json
import string
import time
import zlib
from array import array
from pathlib import Path

import numpy as np

from tests.support.byte_tokenizer import END, VOCAB_SIZE, ByteTokenizer
from tests.support.scripted_engine import HOLD_FILE
from workbench.engines.batching.paged_cache import PagedCache
from workbench.engines.batching.runner import Runner
from workbench.engines.runners.info import describe
from workbench.engines.runners.numpy_sampler import sample_outcomes
from workbench.types.options import Sampling
from workbench.types.plan import BLOCK_TOKENS
from workbench.types.records import Progress

REPLY_TOKENS = 64  # A reply that nothing forces or bounds ends with this token.
_PRIOR = np.zeros(VOCAB_SIZE, np.float32)
_PRIOR[ByteTokenizer().encode(string.ascii_lowercase)] = 6
_PRIOR[END] = -6


class ScriptedRunner(Runner):
    """Each row of logits is a function of the weights and of all tokens before it, and favours letters."""

    def __init__(self, plan, telemetry):
        folder = Path(plan.checkpoint.path)
        telemetry.advance(Progress("Loading weights"))
        while (folder / HOLD_FILE).exists():
            time.sleep(0.01)
        config, weights = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
        if config["load_error"]:
            raise RuntimeError(config["load_error"])
        self._seed, self._step_s = zlib.crc32(weights.read_bytes()), config["step_s"]
        template = (folder / "chat_template.jinja").read_text()
        self.tokenizer = ByteTokenizer(template, config["controls"], config["words"])
        self.cache = PagedCache(plan.kv_tokens // BLOCK_TOKENS, BLOCK_TOKENS)
        sizes = {"weights_bytes": plan.weights_bytes, "kv_bytes": plan.kv_bytes}
        self.info = describe(
            plan, self.tokenizer, [], defaults=Sampling(temperature=0), cache="paged", **sizes
        )

    def run(self, chunks):
        time.sleep(self._step_s)
        rows = [self._logits(chunk.sequence, at) for chunk in chunks for at in chunk.logit_positions]
        return sample_outcomes(rows, chunks)

    def close(self):
        """Do nothing: it holds no memory to speak of."""

    def _logits(self, sequence, position):
        seen = array("H", (sequence.token_ids + sequence.draft)[: position + 1])
        row = _PRIOR + np.random.default_rng(zlib.crc32(seen, self._seed)).standard_normal(
            VOCAB_SIZE, np.float32
        )
        num_output_tokens = len(seen) - sequence.num_prompt_tokens
        if num_output_tokens > 0 and (num_output_tokens + 1) % REPLY_TOKENS == 0:
            row[END] = 30
        return row
