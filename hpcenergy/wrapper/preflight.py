"""Refusing, before the launch, a source that --sensors asks for and this machine lacks."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from hpcenergy.errors import Error
from hpcenergy.model import option_values
from hpcenergy.model.options import Options
from hpcenergy.system.installation import own_environment, python_module

_PATIENCE_SECONDS = 20
_HOST_OPTIONS = {"h", "host", "hosts", "hostfile", "machinefile", "f"}


def names_hosts(command: list[str]) -> bool:
    """Tell whether a launch line has an option that lists the hosts to run on."""
    return any(
        w.startswith("-") and w.lstrip("-").partition("=")[0].lower() in _HOST_OPTIONS for w in command
    )


def runs_here(command: list[str], launcher: str | None) -> bool:
    """Tell whether this machine is one of the job's. A login node says nothing of the compute nodes."""
    if launcher is None or "SLURMD_NODENAME" in os.environ:
        return True
    return launcher == "mpirun" and "SLURM_JOB_ID" not in os.environ and not names_hosts(command)


def check_sensors(options: Options) -> None:
    """Raise Error if a source that --sensors names cannot be read on this machine."""
    asked = option_values.parse_sensors(options.sensors)
    for source in asked.required:
        # In a process of its own, since a vendor's library may crash or hang.
        command = python_module(__name__, source, options.sysfs)
        try:
            answer = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=own_environment(),
                timeout=_PATIENCE_SECONDS,
            )
            domains, reason = json.loads(answer.stdout.splitlines()[-1])
        except (subprocess.TimeoutExpired, ValueError, IndexError):
            domains, reason = [], "its library crashed or hung"
        lacking = [
            domain for domain, name in asked.for_domain.items() if name == source and domain not in domains
        ]
        if not domains:
            cause = f"cannot be read: {reason}" if reason else "is not on this machine"
            raise Error(f"--sensors asks for {source}, which {cause}", "hpcenergy doctor lists what is here")
        if lacking:
            raise Error(f"{source} has no {lacking[0]} sensor here", "hpcenergy doctor lists what is here")


if __name__ == "__main__":
    from hpcenergy.sensors import registry
    from hpcenergy.sensors.machine import Machine

    found = registry.probe(sys.argv[1], Machine(sys.argv[2]))
    offered = [sensor.domain for reader in found.readers for sensor in reader.sensors]
    print("\n" + json.dumps([offered, found.problems[0].reason if found.problems else ""]), flush=True)
    os._exit(0)
