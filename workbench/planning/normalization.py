"""Normalize a launch's source and options, so that two launches can be compared."""

from msgspec.structs import replace

from workbench.planning.sources.source import default_name, is_local, normalize, pasted_options
from workbench.types.checking import changed
from workbench.types.errors import InputError
from workbench.types.options import LaunchOptions
from workbench.types.units import parse_bytes, parse_seconds


def normalize_launch(given: object, options: LaunchOptions) -> tuple[str, LaunchOptions]:
    """Return the source and the options in canonical form. Raise InputError if they contradict each other."""
    source, pasted = normalize(given), pasted_options(given)
    for name, value in pasted.items():
        if changed(options).get(name, value) != value:
            raise InputError(
                f"The address names the {name} {value}, and --{name} another.", "Keep one of the two."
            )
    options = replace(options, **pasted)
    if in_address := pasted_options(options.adapter).get("revision"):
        options = replace(options, adapter_revision=options.adapter_revision or in_address)
    adapter = _second_source(options.adapter, "adapter", options, options.adapter_revision)
    draft = _second_source(options.draft, "draft model", options)
    if draft and options.speculate:
        raise InputError("--draft and --speculate are two sources of draft tokens.", "Keep one of the two.")
    if is_local(source) and options.revision:
        raise InputError(f"{source} is on this machine, and has no revisions.", "Leave out --revision.")
    if "hub" in changed(options) and all(map(is_local, filter(None, (source, adapter, draft)))):
        raise InputError(f"{source} is on this machine, and needs no hub.", "Leave out --hub.")
    if options.keep and options.in_kernel:
        raise InputError("A model in the kernel cannot outlive it.", "Leave out --keep or --in-kernel.")
    for name in ("replicas", "ray", "threads", "hosts"):
        if options.in_kernel and getattr(options, name):
            raise InputError(f"--{name} needs processes beside the kernel.", "Leave out --in-kernel.")
    if options.hosts and (options.replicas or options.ray):
        raise InputError("--hosts makes one engine of several machines.", "Leave out --replicas and --ray.")
    if options.ray and options.device not in (None, "cpu", "cuda"):
        raise InputError("On a cluster, Ray picks the cards.", "Give --device cuda or --device cpu.")
    return source, replace(
        options,
        name=options.name or "+".join(map(default_name, filter(None, (source, adapter)))),
        adapter=adapter,
        draft=draft,
        in_kernel=options.in_kernel or None,
        memory=parse_bytes(options.memory) if options.memory else None,
        idle=parse_seconds(options.idle) if options.idle else None,
    )


def _second_source(
    given: str | None, what: str, options: LaunchOptions, revision: str | None = None
) -> str | None:
    if revision and not (given and not is_local(normalize(given))):
        raise InputError("--adapter-revision needs an adapter from a hub.", "Leave it out.")
    if not given:
        return None
    source, pasted = normalize(given), pasted_options(given)
    if pasted.get("revision", revision) != revision:
        raise InputError(
            f"The {what} is taken from {revision or 'its main branch'}.",
            "Download that revision, and give the folder.",
        )
    if pasted.get("hub", options.hub) != options.hub:
        raise InputError(f"The {what} is on another hub than the model.", "Give both from one, with --hub.")
    return source
