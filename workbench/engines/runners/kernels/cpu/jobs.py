"""These records pass work from Python to the kernels. Arrays are given by their addresses.

A job is one operation on a number of rows. The kernels cut it into tasks, which any thread may take.
"""

from typing import Any

import numpy as np

from workbench.types.plan import BLOCK_TOKENS

PACK, ROUND, LINEAR, NORM, STORE, ATTEND, CONVOLVE, RECUR, LORA, UNPACKED = range(10)  # kinds of job
PLAIN, SILU, GELU_TANH = range(3)  # the last two multiply a gate by the other half of its panel

SPAN = 8 * BLOCK_TOKENS  # attention takes keys in spans of this many, always cut at the same positions
MAX_QUERIES = 48  # of one attention task
MAX_HEAD_SIZE = 640
SCRATCH_BYTES = 2**19  # of each thread


def _record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [*((name, "i8") for name in integers.split()), *((name, "f4") for name in floats.split())]
    return np.dtype(fields, align=True)


JOB = _record("kind arguments num_rows")

# `sources` has the address of each packed column's weights, or 0 for padding.
PACK_ARGUMENTS = _record("sources source_format weights format num_inputs num_panels")

# `bias` and `addend` are in the packed order of columns, and may be 0.
# For quantized weights, ROUND first turns `inputs` into `rounded`.
LINEAR_ARGUMENTS = _record(
    "weights format num_inputs num_outputs num_panels bias addend activation inputs rounded outputs"
)

# UNPACKED reads float32 `weights` with a row for each output. `num_inputs` is a multiple of a vector's lanes.
UNPACKED_ARGUMENTS = _record("weights bias num_inputs num_outputs inputs outputs")

# LORA fills the `addend` of a linear job. `tables` has the address of each row's LOW_RANK records, or 0, and
# `order` lists the rows so that those of one adapter are adjacent.
LORA_ARGUMENTS = _record("tables order first_part num_parts inputs num_inputs addend width")
RANK_GROUP = 4  # a rank is padded to a multiple of this
# `down` has a row for each rank. `up` is indexed by vector, rank and lane, and `columns` places each vector.
LOW_RANK = _record("rank down up columns num_vectors")

# It adds `update`, normalized first if it has a weight, to `residual`, and normalizes that into `outputs`.
NORM_ARGUMENTS = _record("residual update update_weight weight outputs size", "epsilon")

# These arrays have an entry for each token. `tables` has a row of `table_width` blocks for each sequence.
BATCH = _record("positions slots sequences ends order tables table_width")

# STORE writes keys and values into `pages`, after any norms and rotation. ATTEND then reads the pages.
ATTENTION_ARGUMENTS = _record(
    "batch pages queries keys values outputs query_stride key_stride value_stride "
    "num_heads num_kv_heads key_size value_size window is_chunked sinks query_weight key_weight rotations",
    "scale softcap epsilon",
)

# For the next two, a job's rows are sequences. `bounds` says which of `segments` are each one's.
SEGMENT = _record("first num_tokens source target")
SEGMENTS = _record("segments bounds")
CHANNELS_PER_TASK = 512
KEY_GROUP = 4  # RECUR takes a key's entries in groups of this many

# A state holds the inputs of the last `width` - 1 tokens. `weights` has a row for each of `width` tokens.
CONVOLVE_ARGUMENTS = _record("batch states inputs outputs weights bias num_channels width")

# Each token fades a head's state, adds its key times its value, and reads the state with its query.
# By the delta rule, it first subtracts from the value what the state already holds for the key.
RECUR_ARGUMENTS = _record(
    "batch states queries keys values decays gains outputs num_heads num_key_heads key_size value_size "
    "has_delta_rule"
)

# The threads meet here. Each counter has a cache line of its own.
REMAINING, DONE, CURRENT_JOB, NUM_TASKS, IS_CLOSED, YIELD_FUNCTION = 0, 16, 32, 33, 48, 49
CONTROL_SIZE = 64
