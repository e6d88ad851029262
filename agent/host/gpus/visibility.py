"""Which devices a process can see, by its own environment."""

from collections.abc import Mapping, Sequence

from agent.schema.hardware import Gpu

_GRANT = "NVIDIA_VISIBLE_DEVICES"


def visible_to(environment: Mapping[str, str], gpus: Sequence[Gpu]) -> list[Gpu] | None:
    """In the process's order. None where its indices cannot be mapped to devices."""
    is_nvidia = any(gpu.uuid or gpu.lost for gpu in gpus)
    listed = environment.get("CUDA_VISIBLE_DEVICES" if is_nvidia else "ASCEND_RT_VISIBLE_DEVICES")
    if listed is None:
        return list(gpus)
    # CUDA's default order is fastest first, which is the order on the bus only for equal cards.
    by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    has_order = by_bus or len({gpu.name for gpu in gpus}) <= 1
    # A GPU that was lost before it could be identified has no known place in that order.
    has_order &= not is_nvidia or all(gpu.uuid for gpu in gpus)
    in_order = sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "", gpu.index or 0))
    visible: list[Gpu] = []
    for entry in (each.strip() for each in listed.split(",")):
        if entry.isdecimal() and not has_order:
            return None
        found = in_order[int(entry) : int(entry) + 1] if entry.isdecimal() else named(entry, gpus)
        if len(found) != 1:
            break  # an entry that is invalid ends the list
        if found[0] not in visible:
            visible += found
    return visible


def granted_to(
    environment: Mapping[str, str], own_environment: Mapping[str, str], gpus: Sequence[Gpu]
) -> list[Gpu] | None:
    """The devices that a process's container was given, which are all that CUDA numbers there.

    None if its environment does not tell.
    """
    granted = environment.get(_GRANT, "all")
    own_grant = own_environment.get(_GRANT, "all")
    if granted in ("all", own_grant):
        return list(gpus)
    found = []
    for entry in map(str.strip, granted.split(",")):
        # An index is the host's, and our own numbering is the same only if we see every GPU.
        is_index = entry.isdecimal() and own_grant == "all"
        matches = (
            [gpu for gpu in gpus if gpu.index == int(entry)] if is_index else named(entry, gpus)
        )
        if len(matches) != 1:
            return None
        found += matches
    return found


def named(prefix: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The devices whose UUID, or that of a MIG instance on them, starts so."""
    # MIG-GPU-<uuid>/<instance>/<compute instance> names the device itself.
    wanted = prefix.lower().partition("/")[0].replace("mig-gpu-", "gpu-")
    if not wanted.startswith(("gpu-", "mig-")):
        return []
    return [
        gpu
        for gpu in gpus
        if any(uuid.lower().startswith(wanted) for uuid in (gpu.uuid or "", *gpu.mig_uuids))
    ]
