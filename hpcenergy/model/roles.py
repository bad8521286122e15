"""What a recorded process is, if it is not simply a rank. These words are stored in ``Rank.facts``."""

from __future__ import annotations

from hpcenergy.model.recording import Rank

#: A launcher that a script started, and what keeps a node's sampler going for a whole allocation.
LAUNCHER, WATCHER = "launcher", "watcher"
#: A rank's process that has a GPU or a number of its own; one that MPI_Comm_spawn started; and those of a
#: rank's processes that hold no GPU while another does.
WORKER, SPAWNED, HELPERS = "worker", "spawned", "helpers"

#: One of the job's files, and a step that its script started, or "" for the wrapper's own launch.
#: A later launch under ``exec`` is "#1", and so on.
Launch = tuple[int, str]


def role(rank: Rank) -> str:
    return rank.facts.get("role", "")


def launch_of(rank: Rank) -> Launch:
    """Return the launch that a rank belongs to. A launcher belongs to the one that it starts."""
    facts = rank.facts
    later = f"#{facts['later_launch']}" if "later_launch" in facts else ""
    return rank.input_index, facts.get("starts") or facts.get("step", later)


def is_step(launch: Launch) -> bool:
    """Tell whether a script started a launch."""
    return launch[1][:1] not in ("", "#")


def is_later(launch: Launch) -> bool:
    """Tell whether a launch under ``exec`` followed another into the same spool."""
    return launch[1].startswith("#")


def is_script(rank: Rank) -> bool:
    """Tell whether a rank has started steps, or is a worker of one that has."""
    return "has_steps" in rank.facts


def is_parent(rank: Rank) -> bool:
    """Tell whether a rank has itself started steps or workers."""
    return "workers" in rank.facts or (is_script(rank) and not role(rank))


def is_bystander(rank: Rank) -> bool:
    """Tell whether a process does none of the job's work.

    Where an mpirun line could not be wrapped, the launcher stands for the ranks that it started on its node.
    """
    stands_in = "trouble" in rank.facts and rank.facts.get("launcher") == "mpirun"
    return role(rank) == WATCHER or (role(rank) == LAUNCHER and not stands_in)
