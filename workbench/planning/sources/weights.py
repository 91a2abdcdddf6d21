"""Choose the files that hold a model's weights. A folder that was saved into twice may hold two sets."""

from workbench.planning.sources import gguf_names
from workbench.planning.sources.repository import Repository
from workbench.types.errors import LaunchError

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX = ".index.json"


def has_weights(names: list[str]) -> bool:
    return any(_named_like(whole, names) or whole + INDEX in names for whole in (SAFETENSORS, PICKLE))


def choose(repository: Repository) -> list[str]:
    """Return the files of one copy of the weights, in safetensors if there is one.

    Raise LaunchError if there are two in the same format, since engines differ in which they take.
    """
    names, lacking = list(repository.sizes), None
    for whole in (SAFETENSORS, PICKLE):
        listed = listed_shards(repository, whole + INDEX)
        missing = [name for name in listed if name not in names]
        if listed and not missing:
            if whole in names and whole not in listed:
                raise two_sets(repository, whole, f"the shards that {whole}{INDEX} lists")
            return listed
        if found := _without_an_index(repository, whole):  # an index that does not fit them is left over
            return found
        lacking = lacking or (missing and f"{missing[0]}, which {whole}{INDEX} lists, is missing.")
    if lacking:
        raise LaunchError(lacking, "A split model needs all its shards in one folder.")
    return []


def listed_shards(repository: Repository, index: str) -> list[str]:
    if index not in repository.sizes:
        return []
    shards = repository.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise LaunchError(
            f"{repository.where(index)} has no weight_map from tensors to files.", "Save the model again."
        )
    return sorted(set(shards.values()))


def two_sets(repository: Repository, one: str, other: str) -> LaunchError:
    place = "in a downloaded copy, and launch that folder" if repository.hub else "and launch again"
    return LaunchError(
        f"{repository.place} holds two sets of weights, {one} and {other}, "
        "so it is unclear which is the model.",
        f"An earlier save leaves its files behind. Remove the set that you do not mean, {place}.",
    )


def _named_like(whole: str, names: list[str]) -> list[str]:
    stem, _, suffix = whole.partition(".")
    return sorted(
        name for name in names if name.startswith(stem) and name.endswith(f".{suffix}") and "/" not in name
    )


def _without_an_index(repository: Repository, whole: str) -> list[str]:
    found = _named_like(whole, list(repository.sizes))
    if whole in found:
        return [whole]
    if not found:
        return []
    shards = gguf_names.shards(found[0], found)
    if len(shards) > 1 and (others := [name for name in found if name not in shards]):
        raise two_sets(repository, f"the shards from {shards[0]}", others[0])
    return found
