"""Which devices a process can see, by its own environment."""

from collections.abc import Mapping, Sequence

from agent.schema.hardware import Gpu

_GRANT = "NVIDIA_VISIBLE_DEVICES"


def listed_in(listed: str | None, gpus: Sequence[Gpu], *, has_order: bool) -> list[Gpu] | None:
    """Return the devices that a list of indices and UUIDs names. No list means all of them.

    Without `has_order`, an index cannot be mapped to a device, and the result is None.
    """
    if listed is None:
        return list(gpus)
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
