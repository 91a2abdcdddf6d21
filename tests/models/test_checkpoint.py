"""A table checkpoint's key for a real model."""

from workbench.api.tasks.table import keys


def test_the_models_part_of_a_key_is_stable(launch, tiny_folder):
    model = launch(tiny_folder)
    fingerprint = model._deployment.plan.checkpoint.fingerprint
    assert keys.model_key(model._deployment) == keys.digest(
        [fingerprint], "transformers", "float32", None, None
    )
