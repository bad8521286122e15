"""The doctor's findings as plain text."""

from __future__ import annotations

from hpcenergy.analysis.wording import plural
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
        *(_cupti(node["cupti"]) if node["cupti"] else []),
    ]


def text(report: DoctorReport, with_versions: bool = True) -> str:
    blocks = [_node(node) for node in report["nodes"]]
    if report["slurm_energy"]:
        blocks.append(paragraph(_slurm(report["slurm_energy"]), rest=""))
    if with_versions:
        rows = [{"name": name, "version": one or "not installed"} for name, one in report["versions"].items()]
        columns = [name_column("Versions"), Column("", "version", is_text=True)]
        blocks.append([as_text([Table("Versions", columns, rows)])])
    return "\n\n".join("\n".join(block) for block in blocks)
