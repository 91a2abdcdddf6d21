"""The longest pause in a running stream while another request is prepared, against that with no other.

python -m benchmarks.stalls
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import openai

import workbench

_FIELDS = {f"field{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 40 + 1}}}x{n}$"} for n in range(2000)}
_DISTURBANCES = {
    "nothing": None,
    "the first grammar, which indexes the vocabulary": {"extra_body": {"structured_outputs": {"regex": "a"}}},
    "a schema of 2,000 patterns": {"extra_body": {"structured_outputs": {"json": {"properties": _FIELDS}}}},
    "a prompt of 900 kB, tokenized and refused": {"prompt": "some word " * 90_000},
    "a prompt of 30 MB, refused by its size": {"prompt": "some word " * 3_000_000},
}


def _longest_pause(client: openai.OpenAI, name: str, disturbance: dict | None) -> float:
    def disturb() -> None:
        time.sleep(0.3 if disturbance else 4)
        with suppress(openai.BadRequestError):
            if disturbance:
                client.completions.create(model=name, max_tokens=1, **{"prompt": "x"} | disturbance)

    stream = client.completions.create(
        model=name, prompt="1, 2, 3,", stream=True, extra_body={"ignore_eos": True}
    )
    with stream, ThreadPoolExecutor() as pool:
        other, times = pool.submit(disturb), []
        for _ in stream:
            times.append(time.perf_counter())
            if other.done():
                break
        other.result()
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    model = workbench.launch("HuggingFaceTB/SmolLM2-135M-Instruct")
    client = workbench.serve(port=0, api_key=False).client()
    pauses = {title: _longest_pause(client, model.name, fields) for title, fields in _DISTURBANCES.items()}
    for title, seconds in pauses.items():
        print(f"{title}: {1000 * seconds:.0f} ms, {seconds / pauses['nothing']:.1f} times")


if __name__ == "__main__":
    main()
