"""What hpcenergy doctor and hpcenergy calibrate print."""

from __future__ import annotations

from hpcenergy.analysis.calibration import NAMES
from hpcenergy.analysis.wording import number, plural
from hpcenergy.api.columns import Row
from hpcenergy.model.profiles import CpuProfile, Profile
from hpcenergy.model.results.doctor import CuptiCheck, DoctorReport, NodeCheck, SlurmCheck
from hpcenergy.model.slurm import COVERS_WORDS
from hpcenergy.render.text.cells import DOMAIN_NAMES, paragraph, shorten
from hpcenergy.render.text.grids import POWER, Column, Table, as_text, name_column


def _cupti(check: CuptiCheck) -> list[str]:
    problem, version = check["problem"], check["version"]
    lines = paragraph(
        f"CUDA kernels can NOT be traced: {problem}." if problem else "CUDA kernels can be traced."
    )
    if check["path"]:
        lines.append(f"    {check['path']}" + (f" (interface version {version})" if version else ""))
    return lines


def _slurm(check: SlurmCheck) -> str:
    if not check["plugin"]:
        return "Slurm has no energy accounting here."
    if not check["covers"]:
        return (
            f"Slurm's energy accounting ({check['plugin']}) is not used, since what it covers is not known."
        )
    covered = COVERS_WORDS[check["covers"]]
    return (
        f"Slurm's energy accounting ({check['plugin']}) measures the {covered}, for jobs that share no node."
    )


def _sensor_table(node: NodeCheck) -> Table:
    rows = []
    for sensor in node["sensors"]:
        unused = "scope node" if sensor["domain"] == "node" else "cross-check"
        rows.append(
            {
                "name": DOMAIN_NAMES.get(sensor["domain"], "node"),
                "sensor": shorten(sensor["id"].removeprefix(node["host"] + ":"), 20),
                "source": sensor["source"],
                "use": sensor["basis"] if sensor["counted"] else unused,
                "period": f"{sensor['period_seconds'] * 1000:.0f} ms",
                "watts": {"value": sensor["watts"], "basis": "estimated" if sensor["method"] else "measured"},
            }
        )
    words = [Column(key.capitalize(), key, is_text=True) for key in ("sensor", "source", "use")]
    return Table("Sensors", [name_column("Part"), *words, Column("Every", "period"), POWER], rows)


def _node(node: NodeCheck) -> list[str]:
    machine = node["machine"]
    facts = [machine["cpu_model"], plural(machine["sockets"], "socket"), plural(machine["cpus"], "CPU")]
    facts += [f"{machine['ram_bytes'] / 2**30:.0f} GiB", *(["virtual"] if machine["virtual"] else [])]
    lines = paragraph(f"{node['host']}: {', '.join([*facts, *(f'driver {d}' for d in node['drivers'])])}")

    lines.append(as_text([_sensor_table(node)]))

    for estimate in node["estimated"]:
        method = next(
            s["method"] for s in node["sensors"] if s["method"] and s["domain"] == estimate["domain"]
        )
        lines += paragraph(
            f"{DOMAIN_NAMES[estimate['domain']]} is estimated, from {method}: {estimate['reason']}.", "- "
        )
    explained = {estimate["reason"] for estimate in node["estimated"]}
    for problem in (problem for problem in node["problems"] if problem["reason"] not in explained):
        lines += paragraph(f"{problem['source']}: {problem['reason']}.", "- ")
    lines += [line for warning in node["warnings"] for line in paragraph(warning["message"], "- ")]
    # Never wrapped, so that it can be pasted.
    fixes = [estimate["fix"] for estimate in node["estimated"]]
    fixes += [problem["fix"] for problem in node["problems"] if problem["domain"] == "node"]
    for fix in dict.fromkeys(filter(None, fixes)):
        lines += ["An administrator can fix that with:", f"    {fix}"]
    return [
        *lines,
        "The hook loads." if node["hook"]["loads"] else "The hook does NOT load, so regions will be missing.",
        *(
            []
            if not (stacks := node["stacks"])
            else ["Stacks are sampled."]
            if stacks["complete"]
            else ["Stacks are sampled only in part." if stacks["samples"] else "Stacks are NOT sampled."]
        ),
        *(_cupti(node["cupti"]) if node["cupti"] else []),
    ]


def doctor_text(report: DoctorReport, with_versions: bool = True) -> str:
    blocks = [_node(node) for node in report["nodes"]]
    if report["slurm_energy"]:
        blocks.append(paragraph(_slurm(report["slurm_energy"]), rest=""))
    if with_versions:
        rows = [{"name": name, "version": one or "not installed"} for name, one in report["versions"].items()]
        columns = [name_column("Versions"), Column("", "version", is_text=True)]
        blocks.append([as_text([Table("Versions", columns, rows)])])
    return "\n\n".join("\n".join(block) for block in blocks)


def gpu_text(profile: Profile) -> str:
    """Lay out a profile as a table, with its advice and warnings below."""
    rows = [
        {
            "name": NAMES[quantity],
            "Every": f"{figures['period_ms']:.0f}",
            "Window": f"{figures['window_ms']:.0f}",
            "Delay": f"{figures['delay_ms']:.1f} +- {figures['delay_error_ms']:.1f}",
            "Time constant": f"{figures['tau_ms']:.1f} +- {figures['tau_error_ms']:.1f}",
        }
        for quantity, figures in profile["quantities"].items()
    ]
    columns = [Column(key, key) for key in ("Every", "Window", "Delay", "Time constant")]
    lines = paragraph(f"{profile['model']}, driver {profile['driver'] or 'unknown'}")
    lines.append(as_text([Table("Response", [name_column("In ms"), *columns], rows)]))
    if profile["idle_watts"] is not None:
        lines.append(f"Idle, with a program holding the GPU: {number(profile['idle_watts'])} W")
    quantity, best = next(iter(profile["quantities"].items()))
    once, repeated = number(best["shortest_once_ms"], 2), number(best["shortest_repeated_ms"], 2)
    lines += paragraph(
        f"Shortest region to trust, from the {NAMES[quantity]}: {once} ms if it runs once, "
        f"and {repeated} ms if it is repeated many times."
    )
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)


def cpu_text(profile: CpuProfile) -> str:
    """Lay out a processor's curves as a table."""
    threads = profile["threads"]
    rows: list[Row] = [{"name": f"{load * threads:.0f} of {threads}"} for load in profile["package"]["load"]]
    columns = [name_column("Busy threads")]
    for part, curve in ("Package", profile["package"]), ("RAM", profile["ram"]):
        if curve:
            columns += [Column(f"{part}, W", part), Column("Range", part, is_range=True)]
            for row, value, low, high in zip(rows, curve["value"], curve["low"], curve["high"], strict=True):
                row[part] = {"value": value, "low": low, "high": high}
    lines = paragraph(f"{profile['model']}, for each socket with its {profile['ram_gib']:.0f} GiB")
    lines.append(as_text([Table("Power", columns, rows)]))
    lines += paragraph("Each range holds waiting, memory traffic and vector arithmetic, with 10% to spare.")
    if not profile["ram"]:
        lines += paragraph("The RAM has no working counter here, so it keeps the general estimate.")
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)
