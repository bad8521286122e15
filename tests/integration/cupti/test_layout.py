"""The hook's own declarations of CUPTI, against NVIDIA's headers."""

import re

import pytest

from support.jobs import PROGRAMS, ROOT, need

RECORDS = {"KERNEL": "Kernel", "COPY": "Memcpy", "FILL": "Memset", "PEER_COPY": "MemcpyPtoP"}


@pytest.mark.parametrize("version", ["11.8", "12.9", "13.5"])
def test_records_and_constants_are_as_in_nvidias_headers(shell, version):
    wheels = ROOT / "build/cupti" / version
    need(wheels.exists(), f"CUPTI's headers, from make build/cupti/{version}")
    [header] = wheels.glob("nvidia/*/include/cupti_activity.h")
    flags = [f"-isystem{folder}" for folder in [shell.folder, *wheels.glob("nvidia/*/include")]]
    for macro, record in RECORDS.items():
        newest = max(map(int, re.findall(rf"}} *CUpti_Activity{record}(\d+);", header.read_text())))
        flags.append(f"-D{macro}=CUpti_Activity{record}{newest}")
    # The real ones need headers of the compiler's or of OpenGL, and we use nothing of them.
    for name in (
        "builtin_types",
        *(f"generated_cuda{part}_meta" for part in ("_runtime_api", "_gl_interop", "GL")),
    ):
        (shell.folder / f"{name}.h").touch()
    shell.compile("cupti_layout.c", "-c", *flags)
    shell.run("c++", "-fsyntax-only", PROGRAMS / "replay_layout.cpp", *flags)
