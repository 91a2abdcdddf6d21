"""--speculate against plain decoding, on a prompt that edits a text and on one that writes freely.

python -m benchmarks.speculation [SOURCE]
"""

import sys
import time
from statistics import median

import workbench

_CODE = '''def summarise(orders, tax_rate):
    """Totals for each customer, with tax."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    for customer in totals:
        totals[customer] = round(totals[customer] * (1 + tax_rate), 2)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
'''
_PROMPTS = {
    "editing": f"Rename `totals` to `sums`, and give the whole function again.\n```python\n{_CODE}```",
    "writing": "Explain why the sea is salty.",
}
_NUM_RUNS = 5


def _run(model: workbench.Model, prompt: str, num_clients: int) -> tuple[float, list[str]]:
    started = time.perf_counter()
    streams = [
        model.stream(prompt, max_tokens=150, temperature=0.3, seed=seed) for seed in range(num_clients)
    ]
    texts = [stream.reply.text for stream in streams]
    return time.perf_counter() - started, texts


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    plain, speculating = (workbench.launch(source, name=str(on), speculate=on) for on in (False, True))
    for title, prompt in _PROMPTS.items():
        for num_clients in (1, 4):
            num_steps = len(speculating.steps())
            runs = [
                [_run(model, prompt, num_clients) for model in (plain, speculating)] for _ in range(_NUM_RUNS)
            ]
            steps = speculating.steps()[num_steps:]
            ratio = median(slow / fast for (slow, _), (fast, _) in runs)
            accepted = steps.accepted_tokens.sum() / max(1, steps.drafted_tokens.sum())
            print(
                f"{title}, {num_clients} at once: {ratio:.2f} times as fast, "
                f"{accepted:.0%} of the draft tokens accepted, "
                f"same texts: {all(one == other for (_, one), (_, other) in runs)}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
