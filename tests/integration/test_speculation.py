"""Accepted draft tokens obey a request's limits."""


def test_limits_stops_and_grammars_hold_within_a_run_of_draft_tokens(launch, scripted_folder):
    model = launch(scripted_folder, speculate=True, context=64)
    same = {"logit_bias": {70: 100}, "ignore_eos": True}
    [letter] = model.complete("x", max_tokens=1, **same).text
    assert model.complete("x", max_tokens=21, **same).text == letter * 21
    assert model.complete("x", **same).usage.total_tokens == 64
    assert model.complete("x", stop=letter * 17, **same).usage.completion_tokens == 17
    assert model.complete("x", regex=f"{letter}{{20}}z", **same).text == f"{letter * 20}z"
    assert model.steps().accepted_tokens.sum() > 40
