"""The engine "scripted" runs a model that needs no ML library. This module has its spec and its files.

An entry point adds the engine to every process of the tests, so workers, daemons and kernels can run it.
"""

import json
from contextlib import contextmanager

from tests.support.byte_tokenizer import TEMPLATE, VOCAB_SIZE, ByteTokenizer
from workbench.engines.specs.built_in import TRANSFORMERS
from workbench.engines.specs.spec import EngineSpec

SPEC = EngineSpec(
    name="scripted",
    options=TRANSFORMERS.options - {"adapter", "quantize", "trust_remote_code"},
    loader="tests.support.scripted_runner:ScriptedRunner",
    gpu_probe="print([])",
    allocates_kv_lazily=True,
)
HOLD_FILE = "hold.txt"
_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


def save(folder, *, seed=0, template=TEMPLATE, controls=(), words=(), step_s=0.002, load_error=None):
    """Write a scripted model into `folder`, and return the folder.

    The weights hold only `seed`. Each step takes `step_s`, so that a reply to the end of the context
    outlasts a test's look at it. With `load_error`, loading raises a RuntimeError of that text.
    """
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"controls": controls, "words": words, "step_s": step_s, "load_error": load_error}
    (folder / "config.json").write_text(json.dumps(_CONFIG | settings))
    (folder / "chat_template.jinja").write_text(template or "")
    header = json.dumps({"seed": {"dtype": "BF16", "shape": [4], "data_offsets": [0, 8]}}).encode()
    weights = len(header).to_bytes(8, "little") + header + seed.to_bytes(8, "little")
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def with_tokens(folder, controls, template=TEMPLATE):
    """Give a saved model more control tokens or another template, and return its tokenizer."""
    save(folder, template=template, controls=controls)
    return ByteTokenizer(template, controls)


@contextmanager
def held_loading(folder):
    """Keep every load of this model, in any process, from finishing until the block ends."""
    (folder / HOLD_FILE).touch()
    try:
        yield
    finally:
        (folder / HOLD_FILE).unlink()
