"""Spread one model on several of this machine's GPUs, or on several Macs."""

import ipaddress
import math
import socket
from collections.abc import Callable

from msgspec.structs import replace

from workbench.engines.specs.spec import EngineSpec
from workbench.types.errors import InputError, TooLargeError
from workbench.types.options import LaunchOptions
from workbench.types.plan import CompactKV, Hardware, ModelMetadata, Plan


def over_gpus(
    plan: Callable[[LaunchOptions], Plan], machine: Hardware, options: LaunchOptions, spec: EngineSpec
) -> Plan:
    """Plan the model, and if it is too large, spread its layers over as few GPUs as it needs.

    This applies to engines that split by layer. The GPUs take turns, so more would be no faster. llama.cpp
    leaves layers on the CPU only if all of them together are too small.
    """
    cards = sorted(
        (gpu for gpu in machine.accelerators if gpu.id.startswith("cuda")), key=lambda gpu: -gpu.free_bytes
    )
    if spec.multi_gpu != "layers" or options.device not in (None, "cuda") or options.gpu_layers is not None:
        cards = []
    plans, refusals = [], []
    for count in range(1, max(1, len(cards)) + 1):
        listed = ",".join(gpu.id for gpu in cards[:count])
        try:
            plans.append(plan(replace(options, device=listed) if count > 1 else options))
        except TooLargeError as error:
            refusals.append(error)
        if plans and plans[-1].gpu_layers is None:
            break
    if not plans:
        raise refusals[-1]
    best = max(plans, key=lambda each: math.inf if each.gpu_layers is None else each.gpu_layers)
    if best is plans[0] and not refusals:
        return best
    note = f"No one card has room for it, so its layers are spread over {len(best.devices)}."
    return replace(best, options=options, notes=(*best.notes, note))


def share_of_this_host(metadata: ModelMetadata, hosts: str) -> ModelMetadata:
    """Return the metadata of the part of the model that this host, the first of a pipeline, holds.

    The first host has the most layers. Every host has the embedding and the output layer.
    """
    addresses = hosts.split(",")
    try:
        if len([ipaddress.IPv4Address(address) for address in addresses]) < 2:
            raise ValueError
    except ValueError:
        raise InputError(
            f"--hosts takes two or more IPv4 addresses, not {hosts!r}.",
            "Write them as 192.168.1.10,192.168.1.11.",
        ) from None
    try:
        socket.create_server((addresses[0], 0)).close()
    except OSError:
        raise InputError(f"{addresses[0]} is no address of this machine.", "Name this one first.") from None
    if len(addresses) > metadata.num_layers:
        raise InputError(
            f"The model has {metadata.num_layers} layers, too few for {len(addresses)} hosts.", "Use fewer."
        )
    share = -(-metadata.num_layers // len(addresses)) / metadata.num_layers
    compact = metadata.compact_kv
    ends = metadata.embedding_parameters + metadata.head_parameters
    num_parameters = ends + int(share * (metadata.num_parameters - ends))
    return replace(
        metadata,
        num_parameters=num_parameters,
        stored_bytes=metadata.stored_bytes * num_parameters // max(1, metadata.num_parameters),
        kv_values_per_token=int(share * metadata.kv_values_per_token),
        compact_kv=compact
        and CompactKV(int(share * compact.full_values), int(share * compact.window_values), compact.window),
        state_bytes=int(share * metadata.state_bytes),
    )
