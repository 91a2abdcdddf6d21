"""The token inspector's branches, on a real model."""

import workbench
from tests.support import command, eventually


def settled(panel):
    return eventually(lambda: not (state := command(panel, "nothing"))["busy"] and state, 60)


def test_a_branch_is_what_the_model_writes_after_that_token(smol, panels):
    question = "List the planets, and say something about each."
    panels.append(panel := workbench.inspect(question, model=smol.name, max_tokens=30, temperature=0))
    settled(panel)
    reply, first = smol.ask(question, max_tokens=30, temperature=0), panel.tokens
    assert panel.text == reply.text
    other, logprob = first.alternatives[25][2]

    command(panel, "branch", **{"from": 0}, position=25, rank=2)
    state, second = settled(panel), panel.tokens
    start = "".join(first.token[:25]) + other
    assert (second.token[:26].sum(), second.logprob[25], state["forks"]) == (start, logprob, [25])
    request = smol.requests(texts=True).iloc[-1]
    assert (request.origin, request.prompt_tokens - request.cached_tokens <= 16) == ("inspect", True)
    assert request.prompt.endswith(f"{question}<|im_end|>\n<|im_start|>assistant\n{start}")
    assert panel.text == start + smol.complete(request.prompt, max_tokens=30, temperature=0).text

    # The way back, and the same choice again, find the branches that are there.
    assert command(panel, "branch", **{"from": 1}, position=25, rank=0)["shown"] == 0
    assert command(panel, "branch", **{"from": 0}, position=25, rank=2)["shown"] == 1
    assert "no such alternative" in command(panel, "branch", **{"from": 0}, position=25, rank=9)["problem"]


def test_the_end_token_ends_a_branch(smol, panels):
    panels.append(panel := workbench.inspect("Capital of France?", model=smol.name, score="It is Paris. And"))
    settled(panel)
    rank = [text for text, _ in panel.tokens.alternatives.iloc[-1]].index("<|im_end|>")
    state = command(panel, "branch", **{"from": 0}, position=len(panel.tokens) - 1, rank=rank)
    assert (state["busy"], panel.text) == (False, "It is Paris.")
