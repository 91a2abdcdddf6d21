"""Two notebook workloads for any OpenAI-compatible server on this machine."""

import asyncio
import random
import time
from dataclasses import dataclass

import openai

CLIENTS = 16
_TEXT = (
    "the parcel came late but the lamp inside was fine and my sister said it gives a warm light "
    "although its switch feels loose so we wrote to the shop which sent a new part within one week"
)


@dataclass(frozen=True)
class Ask:
    messages: list[dict[str, str]]
    max_tokens: int


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_TEXT.split(), k=count))


def burst(rng: random.Random) -> list[Ask]:
    """32 unrelated requests: prompts of 10 to 150 words, replies of 32 to 96 tokens."""
    prompts = [f"{_words(rng, rng.randint(10, 150))}\nMake a long tale of that." for _ in range(32)]
    return [Ask([{"role": "user", "content": prompt}], rng.randint(32, 96)) for prompt in prompts]


def table(rng: random.Random) -> list[Ask]:
    """48 rows of 20 words behind one instruction of 600, with replies of 8 tokens."""
    instruction = {"role": "system", "content": f"Rate each row as in these examples: {_words(rng, 600)}"}
    return [Ask([instruction, {"role": "user", "content": _words(rng, 20)}], 8) for _ in range(48)]


def measure(url: str, model: str, asks: list[Ask]) -> tuple[float, int]:
    """Seconds until all are answered, and the tokens generated."""

    async def run() -> tuple[float, int]:
        pending, num_tokens = list(reversed(asks)), 0

        async def work(client: openai.AsyncOpenAI) -> None:
            nonlocal num_tokens
            while pending:
                ask = pending.pop()
                stream = await client.chat.completions.create(
                    model=model,
                    messages=ask.messages,
                    max_tokens=ask.max_tokens,
                    temperature=0,
                    stream=True,
                    stream_options={"include_usage": True},
                )
                usages = [chunk.usage async for chunk in stream if chunk.usage]
                num_tokens += usages[-1].completion_tokens

        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            start = time.perf_counter()
            await asyncio.gather(*(work(client) for _ in range(CLIENTS)))
            return time.perf_counter() - start, num_tokens

    return asyncio.run(run())
