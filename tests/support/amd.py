"""AMD GPUs of known power: their sysfs entries, and a stand-in for the ``amdsmi`` package."""

import itertools
import json
import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

_CPUS_PER_SOCKET = 2


@dataclass
class Die:
    """A GPU as ROCr counts them: a die, or a partition of a package."""

    address: str
    watts: float  # 0 on a card's second die
    model: str = "0x740f"  # the PCI device number, here an MI210's
    limit_watts: float = 300.0
    power_file: str = "power1_average"
    mode: str | None = None  # of partitioning, such as "CPX"
    partition: int = 0  # only the first is a PCI device
    socket: int | None = None  # for an APU
    consumer_apu: bool = False
    allowed: bool = True  # by the job's cgroup
    counter: bool = True
    counter_watts: float | None = None  # for a counter that disagrees with the power
    counter_jitter_joules: float = 0.0
    utilization: int | None = 90  # None is unsupported, here and below
    pids: list[int] | None = None
    pid_file: Path | None = None  # programs append their pids; those still alive are listed

    @property
    def unique_id(self):
        return int(self.address.translate(str.maketrans("", "", ":.")), 16) * 0x9E3779B97F4A7C15 % 2**64

    @property
    def uuid(self):
        return f"GPU-{self.unique_id:016x}"


def mi250x(watts=(89, 93, 88, 88), **options):
    """Two dies for each of up to four cards, at the addresses that they have in a Cray EX."""
    dies = []
    for bus, card_watts in zip((0xC1, 0xC9, 0xD1, 0xD9), watts, strict=False):
        first = Die(f"0000:{bus:02x}:00.0", card_watts, "0x7408", 560.0, **options)
        dies += [first, replace(first, address=f"0000:{bus + 5:02x}:00.0", watts=0, limit_watts=0)]
    return dies


def mi300a(watts=(400, 410, 420, 430), mode="SPX", **options):
    """The partitions of one package for each socket."""
    options |= {"model": "0x74a0", "limit_watts": 550.0, "power_file": "power1_input", "mode": mode}
    return [
        Die(f"{socket:04x}:02:00.{n}", package_watts, partition=n, socket=socket, **options)
        for socket, package_watts in enumerate(watts)
        for n in range({"SPX": 1, "TPX": 3, "CPX": 6}[mode])
    ]


def add_amdgpu(root, dies, *, kfd=True):
    """Adds the dies, given in ROCr's order, to a sysfs root, with the CPUs of any APUs.

    If one is not ``allowed``, render nodes go in ``dev/dri`` beside the root.
    """
    root = Path(root).absolute()
    nodes = root / "class/kfd/kfd/topology/nodes"
    if kfd:
        _write(nodes / "0", properties="cpu_cores_count 64\nsimd_count 0\nlocation_id 0")
    for index, die in enumerate(dies):
        minor = 128 + index
        if not die.partition:
            _add_device(root, die, minor)
        if kfd:
            _write(nodes / str(index + 1), properties=_kfd_properties(die, minor))
        if not all(other.allowed for other in dies):
            node = root.parent / f"dev/dri/renderD{minor}"
            node.parent.mkdir(parents=True, exist_ok=True)
            if die.allowed:
                node.touch()
            else:
                node.symlink_to("refused")  # no mode would keep root out
    return {"HPCENERGY_SYSFS": str(root)}


def _write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


def _kfd_properties(die, minor):
    domain, bus, slot, function = (int(part, 16) for part in die.address.replace(".", ":").split(":"))
    return (
        f"simd_count 440\nlocation_id {bus << 8 | slot << 3 | function}\ndomain {domain}\n"
        f"drm_render_minor {minor}\nunique_id {die.unique_id}"
    )


def _add_device(root, die, minor):
    device = root / "bus/pci/devices" / die.address
    _write(device, vendor="0x1002", device=die.model, unique_id=f"{die.unique_id:016x}")
    _write(device / f"drm/renderD{minor}")
    _write(device, **{"class": "0x120000" if die.mode else "0x038000"})
    if die.mode:
        _write(device, current_compute_partition=die.mode)
    if die.socket is not None:
        cpus = range(die.socket * _CPUS_PER_SOCKET, (die.socket + 1) * _CPUS_PER_SOCKET)
        _write(device, local_cpulist=f"{cpus[0]}-{cpus[-1]}", numa_node=die.socket)
        for cpu in cpus:
            _write(root / f"devices/system/cpu/cpu{cpu}/topology", physical_package_id=die.socket)
    driver = root / "bus/pci/drivers/amdgpu"
    _write(driver, bind="")
    (driver / die.address).symlink_to(device)

    chip = next(c for n in itertools.count() if not (c := root / f"class/hwmon/hwmon{n}").exists())
    _write(chip, name="amdgpu", power1_cap=round(die.limit_watts * 1e6))
    _write(chip, **{die.power_file: round(die.watts * 1e6)})
    if die.consumer_apu:
        _write(chip, in1_label="vddnb")
    (chip / "device").symlink_to(device)


class FakeAmdSmi:
    """A package in ``folder``, which a process started with ``env`` imports.

    It has the shapes of ``release``, 5.7 to 7.0, and the functions named in ``failing`` raise.
    With ``shares_table``, calls that overlap get each other's answers, as before ROCm 7.2.
    FAKE_AMDSMI_VISIBLE=1,3 hides the other dies from one process's library, but not in sysfs.
    """

    def __init__(self, folder, dies, release="7.0", *, failing=(), shares_table=False):
        self.folder = Path(folder).absolute()
        search_path = [str(self.folder), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": ":".join(filter(None, search_path))}
        settings = {
            "release": release,
            "failing": list(failing),
            "shares_table": shares_table,
            "origin_seconds": time.time() - 1000,
            "dies": [vars(die) for die in dies],
        }
        package = self.folder / "amdsmi"
        _write(package, **{"settings.json": json.dumps(settings, default=str)})
        shutil.copy(Path(__file__).with_name("fake_amdsmi.py"), package / "__init__.py")
