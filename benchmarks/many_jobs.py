"""Listing 10,000 job files. They are copies of a real recording, each with its own identity and date.

To save time, a copy's stored summary is left outdated, so only its entry can make the list quick.
"""

import json
import os
import shutil
import sys

import h5py
from common import HERE, HPCENERGY, Row, run

RECORDING = HERE.parent / "tests/data/h200-stacks/euler.h5"
COUNT = 10_000


def write(folder, count):
    from hpcenergy.analysis.comparison.jobs import entry_of
    from hpcenergy.api.merge import write_job
    from hpcenergy.api.open import analysis_digest
    from hpcenergy.store.job_file import layout
    from hpcenergy.store.job_file.reader import JobFile
    from hpcenergy.wrapper.survey import Survey

    source = JobFile(str(RECORDING))
    job = source.metadata | {"provenance": Survey([sys.executable]).result(has_ended=True)}
    summary = write_job("first.h5", job, source.regions, source.nodes()).summary
    for number in range(count):
        os.makedirs(place := f"{folder}/{number // 1000}", exist_ok=True)
        job["run"], summary["job"]["label"] = f"{number:012x}", f"run {number}"
        for part in (summary["job"], *summary["steps"]):
            part["begin_epoch_seconds"] += 600
        texts = {
            name: layout.as_json(value).encode()
            for name, value in (("job", job), ("entry", entry_of(summary, job)))
        }
        with h5py.File(shutil.copy("first.h5", f"{place}/{number}.h5"), "r+") as file:
            for name, text in texts.items():
                del file[name]
                file.create_dataset(name, data=[text], dtype=f"S{len(text)}", compression=1, fletcher32=True)
            mark = layout.summary_mark(analysis_digest(), *texts.values()).encode()
            file["entry"].attrs.create("analysis", mark, dtype=f"S{len(mark)}")


def jobs():
    run(sys.executable, __file__, "all", COUNT)  # A child's peak memory starts from its parent's.

    def listed(cache, *words):
        return run(*HPCENERGY, "jobs", *words, env=os.environ | {"XDG_CACHE_HOME": os.path.abspath(cache)})

    few, first, again = listed("few", "all/0"), listed("cache", "all"), listed("cache", "all")
    os.mkdir("old")
    old = [shutil.copy(path, f"old/{n}.h5") for n, path in enumerate(RECORDING.parents[1].rglob("*.h5"))]
    analysed, cached = listed("cache", "old"), listed("cache", "old")
    assert json.loads(listed("cache", "all", "--format", "json").stdout)["total"]["jobs"] == COUNT
    what = f"`jobs` on {COUNT:,} job files"
    yield Row(what, f"{first.seconds:.1f} s, and {again.seconds:.1f} s again", "30 s", first.seconds < 30)
    memory = f"{first.peak_mib:.0f} MiB, against {few.peak_mib:.0f} MiB for 1,000"
    yield Row("Its memory", memory, "at most 1.25 times", first.peak_mib <= 1.25 * few.peak_mib)
    yield Row(
        f"`jobs` on {len(old)} files of earlier releases",
        f"{analysed.seconds:.1f} s, and {cached.seconds:.1f} s again",
    )


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]))
