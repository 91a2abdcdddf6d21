"""Embedding and reranking in a worker, against sentence-transformers in this process.

python -m benchmarks.pooling
"""

import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import workbench
from benchmarks.results import Result, ratio_of, show
from benchmarks.workloads import words

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_NUM_RUNS = 9


def passages(count: int, most_words: int = 120) -> list[str]:
    rng = random.Random(0)
    return [words(rng, rng.randint(4, most_words)) for _ in range(count)]


def _compare(measure: str, ours: Callable[[], object], theirs: Callable[[], object]) -> Result:
    def seconds(run: Callable[[], object]) -> float:
        time.sleep(0.3)  # the other side's threads spin for a while
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    difference = abs(np.asarray(ours()) - np.asarray(theirs())).max()
    pairs = [(seconds(theirs), seconds(ours)) for _ in range(_NUM_RUNS)]
    return ratio_of(
        measure, pairs, f"{{1:.2f}} s against {{0:.2f}}; they differ by {difference:.0e}", at_least=0.9
    )


def measure() -> Iterator[Result]:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    corpus, queries = passages(600), passages(200, 14)
    ours, theirs = workbench.launch(EMBEDDER, device="cpu"), SentenceTransformer(EMBEDDER, device="cpu")
    yield _compare("Embed 600 passages", lambda: ours.embed(corpus), lambda: theirs.encode(corpus))
    yield _compare(
        "Embed 200 queries, one by one",
        lambda: list(map(ours.embed, queries)),
        lambda: list(map(theirs.encode, queries)),
    )
    with ThreadPoolExecutor(16) as clients:
        yield _compare(
            "The same from 16 threads",
            lambda: list(clients.map(ours.embed, queries)),
            lambda: list(clients.map(theirs.encode, queries)),
        )
    ours.stop()
    ours, crossed = workbench.launch(RERANKER, device="cpu"), CrossEncoder(RERANKER, device="cpu")
    for count in (20, 400):
        some = corpus[:count]
        yield _compare(
            f"Rerank {count} passages",
            lambda some=some: ours.rerank(queries[0], some).sort_index().score,
            lambda some=some: crossed.predict([(queries[0], text) for text in some]),
        )
    ours.stop()


if __name__ == "__main__":
    show(measure())
