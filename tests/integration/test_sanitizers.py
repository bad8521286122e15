"""The C parts under the sanitizers, driven by tests/programs/sanitizer_stress.c and cuda_stress.c."""

import os
import platform
from collections import Counter
from pathlib import Path

import pytest

from support.cuda import FakeCuda, Traced
from support.jobs import PROGRAMS, ROOT, built_once, need, wait_until

LAUNCH = ROOT / "launch"
COMMON = sorted(LAUNCH.glob("common/*.c"))
HOOK = [*sorted(LAUNCH.glob("hook/**/*.c")), LAUNCH / "interpose/lookup.c"]
SOURCES = {
    "hpcenergy-shim": sorted(set(LAUNCH.glob("shim/*.c")) - {LAUNCH / "shim/keeper.c"}),
    "hpcenergy-keeper": [LAUNCH / "shim/keeper.c", LAUNCH / "shim/node_folder.c"],
}
THREADS, STEPS, LABELS, SECTIONS, CHILDREN, MAX_DEPTH = 4, 40_000, 10_000, 500, 20, 128


def build(shell, tmp_path_factory, sanitizers, stress, others=()):
    """Link ``stress`` with the hook. Returns the words that must go in front of what it built."""
    # The keeper has no standard error, so reports go to files.
    shell.env |= dict.fromkeys(["UBSAN_OPTIONS", "TSAN_OPTIONS"], f"log_path={shell.folder}/report")
    # The leak check needs ptrace, which containers often forbid.
    shell.env["ASAN_OPTIONS"] = f"log_path={shell.folder}/report:detect_leaks=0"
    flags = ["-g", "-O1", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
    # Linked as shared libraries, UBSan beside ASan ignores log_path.
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-static-libubsan"]
    # Older runtimes cannot start under the wider address randomization of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    prefix = fixed_addresses if shell.run(*fixed_addresses, "true", status=None).returncode == 0 else []

    (shell.folder / "probe.c").write_text("int main(void) { return 0; }\n")
    works = shell.run("cc", *flags, "probe.c", status=None).returncode == 0
    need(works and shell.run(*prefix, "./a.out", status=None).returncode == 0, f"-fsanitize={sanitizers}")

    def compile_parts(builder):
        for name, sources in {"common.o": COMMON, "hook.o": HOOK}.items():
            builder.run("cc", *flags, "-r", *sources, "-o", name)

    parts = built_once(tmp_path_factory, sanitizers, compile_parts)
    for name, sources in dict(others, stress=[*stress, parts / "hook.o"]).items():
        shell.run("cc", *flags, *sources, parts / "common.o", "-o", name, "-pthread", "-ldl")
    return prefix


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_c_parts_keep_exact_counts_under_stress_with_no_sanitizer_report(
    shell, tmp_path_factory, sanitizers
):
    folder = shell.folder
    prefix = build(shell, tmp_path_factory, sanitizers, [PROGRAMS / "sanitizer_stress.c"], SOURCES)

    sampler = [folder / "stress", "sampler", folder / "started", folder / "stop"]
    settings = [f"--run={os.urandom(6).hex()}", f"--spool={folder}", f"--hook={folder}/stress"]
    settings += ["--launcher=none", "--kernels=1", "--max-events=100000000"]
    settings += [f"--sampler={word}" for word in sampler]
    program = "sh", "-c", 'dirname "$HPCENERGY_RANK_FILE" > node-folder; exec ./stress'
    try:
        result = shell.run(*prefix, "./hpcenergy-shim", *settings, "--", *program, status=None)
    finally:
        (folder / "stop").touch()

    def reports():
        return "".join(path.read_text() for path in folder.glob("report.*"))

    assert (result.returncode, result.stderr, reports()) == (0, "", "")
    node_folder = Path((folder / "node-folder").read_text().strip())
    wait_until(lambda: reports() or not node_folder.exists())
    assert reports() == ""

    counts = Counter()
    for label, _, count in (line.rpartition(" ") for line in result.stdout.splitlines()):
        counts["label" if label.startswith("label ") else label] += int(count)
    assert counts.pop("pauses") >= counts.pop("resumes") > 0
    unnamed = counts.pop("unnamed")
    assert unnamed > 0
    assert dict(counts) == {
        "steps": 2 * THREADS,
        "step": 2 * THREADS * STEPS,
        "work": 2 * THREADS * STEPS,
        "child": 2 * CHILDREN,
        "shared": 1,
        "section": THREADS * SECTIONS,
        "kernel": THREADS * SECTIONS,
        "a (A) <- b (B)": THREADS * SECTIONS,
        "deep": THREADS * MAX_DEPTH,
        "too_deep": THREADS * MAX_DEPTH,
        "label": THREADS * LABELS - unnamed,
        "(other regions)": unnamed,
        "stray_ends": 0,
    }


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_tracing_kernels_gives_no_sanitizer_report(shell, tmp_path_factory, sanitizers):
    driver = FakeCuda(shell).folder / "libcuda.so.1"
    prefix = build(shell, tmp_path_factory, sanitizers, [PROGRAMS / "cuda_stress.c", driver])
    program = "env", "-u", "CUDA_INJECTION64_PATH", *prefix, "./stress"
    result = shell.hpcenergy("--kernels", "--no-preload", "run", "--", *program, status=None)
    reports = "".join(path.read_text() for path in shell.folder.glob("report.*"))
    assert (reports, result.returncode) == ("", 0)
    traced = Traced.read(shell.folder / "job.h5")
    assert len(traced.track.windows) >= 2
    assert set(traced.counts()) == {"alone", "in a thread", "(copy to GPU)"}
