"""Which GPUs a rank's device variables select."""

from __future__ import annotations

from collections.abc import Mapping

from hpcenergy.model.sensor import Gpu

VARIABLES = {
    "cuda": ["CUDA_VISIBLE_DEVICES"],
    "rocm": ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"],
    "level_zero": ["ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"],
}

#: What the hook calls each runtime in its note of Kokkos's device, such as ``hip:0``.
KOKKOS_NAMES = {"cuda": "cuda", "rocm": "hip"}


def selected(gpus: list[Gpu], runtime: str, variables: Mapping[str, str]) -> list[str]:
    """Return the IDs of the GPUs that a program of this runtime gets, in the order of its ordinals.

    A GPU comes once for each of its tiles or MIG devices that is a device to the program.
    """
    select = {"cuda": _cuda, "rocm": _rocm, "level_zero": _level_zero}[runtime]
    return [gpu.id for gpu in select([gpu for gpu in gpus if gpu.runtime == runtime], variables)]


def _index(text: str, count: int) -> int | None:
    short_number = text.isascii() and text.isdigit() and len(text) < 10
    return int(text) if short_number and int(text) < count else None


def _match(entry: str, gpus: list[Gpu]) -> Gpu | None:
    if (index := _index(entry, len(gpus))) is not None:
        return gpus[index]
    # The old form of a MIG name is MIG-GPU-UUID/instance/slice.
    name = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    if not name.startswith(("GPU-", "MIG-")):
        return None
    found = [gpu for gpu in gpus if any(n.lower().startswith(name.lower()) for n in (gpu.id, *gpu.aliases))]
    return found[0] if len(found) == 1 else None


def _narrow(gpus: list[Gpu], value: str | None, *, repeat_ends: bool = False) -> list[Gpu]:
    """Apply a list of devices as CUDA and ROCm do: it ends at the first entry that names no one device."""
    if value is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in value.split(","):
        gpu = _match(entry.strip(), gpus)
        if gpu is None or (repeat_ends and gpu in chosen):
            break
        chosen.append(gpu)
    return chosen


def _cuda(gpus: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    return _narrow(gpus, variables.get("CUDA_VISIBLE_DEVICES"))


def _rocm(gpus: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """Select as ROCm does: ROCr filters first, and HIP or OpenCL then indexes what remains."""
    first, *others = (variables.get(name) for name in VARIABLES["rocm"])
    remaining = _narrow(gpus, first and first.upper(), repeat_ends=True)
    second = next(filter(None, others), None)
    chosen = _narrow(remaining, second)
    if second == first:
        # Slurm can put one list in all of them. Read twice, "2,3" would leave nothing, yet those
        # are the job's GPUs, and a program that does not go through HIP gets them.
        chosen = chosen + remaining
    return list({gpu.id: gpu for gpu in chosen}.values())


def _level_zero(cards: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """Select as Intel's runtime does: it skips entries that name nothing, and keeps the cards' order."""
    composite = variables.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    devices = cards if composite else [card for card in cards for _ in range(len(card.aliases) or 1)]
    mask = variables.get("ZE_AFFINITY_MASK", "")
    if mask in ("", "default"):
        return devices
    chosen = set()
    for entry in mask.split(","):
        device, dot, tile = entry.strip().partition(".")
        index = _index(device, len(devices))
        if index is None:
            continue
        # CARD.TILE means something only where the devices are cards.
        if not dot or (composite and _index(tile, len(devices[index].aliases) or 1) is not None):
            chosen.add(index)
    return [devices[index] for index in sorted(chosen)]
