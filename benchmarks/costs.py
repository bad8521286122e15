"""What recording costs, as a Markdown table: python benchmarks/costs.py [NAME...]

It works in a temporary folder. perun and CodeCarbon are compared if they are on PATH.
"""

import os
import sys
import tempfile

import at_scale
import findings
import many_jobs
import on_gpu
import on_node
import stacks

BENCHMARKS = [
    *(on_node.startup, on_node.hook, on_node.crowd),
    *(stacks.stacks_slowdown, stacks.stacks_crowd, stacks.stacks_startup, stacks.stacks_accuracy),
    stacks.stacks_coupled,
    *(findings.savings_recorded, findings.savings_on_cpus, findings.savings_on_test_gpus, findings.stages),
    *(on_gpu.kernels, on_gpu.regions, on_gpu.sampler),
    *(at_scale.long, at_scale.launches, at_scale.wide, at_scale.shared, at_scale.week),
    many_jobs.jobs,
]


def main(*names):
    known = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(known)}")
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    print("| | Result | Target |\n| --- | --- | --- |")
    for name in names or known:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for row in known[name]():
                print(
                    f"| {row.what} | {row.result} | {row.target}{': **missed**' * (row.met is False)} |",
                    flush=True,
                )
            os.chdir("/")


if __name__ == "__main__":
    main(*sys.argv[1:])
