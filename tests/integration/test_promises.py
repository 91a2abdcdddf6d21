"""The columns that users' programs rely on."""

import workbench


def test_the_tables_keep_their_columns(launch, scripted_folder):
    """Those of the records are in surface.txt, and those of `rerank` in test_pooling.py."""
    model, counts = launch(scripted_folder), "prompt_tokens cached_tokens completion_tokens"
    tables = [
        (model.ask("Hi", max_tokens=1).tokens, "token logprob alternatives time"),
        (model.score("Hi you"), "text logprob num_tokens perplexity tokens"),
        (
            model.map(["a"], "{item}", choices=["x", "y"], probabilities=True),
            "answer p_x error finish_reason",
        ),
        (
            workbench.compare("Hi", [model], vary={"seed": [0, 1]}, max_tokens=1),
            f"model seed text tokens_per_s first_token_s latency_s {counts} finish_reason error",
        ),
        (
            workbench.bench(model, concurrency=1, prompt_words=1, max_tokens=2).frame.reset_index(),
            "concurrency tokens_per_s requests_per_s request_tokens_per_s first_token_s first_token_p95_s "
            "latency_s",
        ),
        (
            workbench.plan(scripted_folder).engines.reset_index(),
            "engine usable problem device dtype quantization weights_bytes kv_bytes_per_token kv_tokens "
            "context concurrency max_batch memory_bytes download_bytes",
        ),
        (workbench.cache(), "model hub size_bytes last_used path"),
    ]
    for table, columns in tables:
        assert set(columns.split()) <= set(table.columns)
