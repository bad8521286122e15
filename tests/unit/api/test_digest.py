"""A stored summary is used only by the code that made it."""

import shutil
import subprocess
import sys
from pathlib import Path

from hpcenergy.api.open import digest_of
from support.jobs import ROOT

LIST_MODULES = """
import sys, hpcenergy
hpcenergy.load(sys.argv[1]).summary(scope="node")
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("hpcenergy")), sep="\\n")
"""


def test_a_change_to_any_code_that_a_summary_runs_outdates_it(tmp_path):
    command = [sys.executable, "-c", LIST_MODULES, ROOT / "tests/data/job-v1.h5"]
    used = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(used) > 40
    package = Path(shutil.copytree(ROOT / "hpcenergy", tmp_path / "hpcenergy"))
    digests = {digest_of(package)}
    for file in used:
        with open(package / Path(file).relative_to(ROOT / "hpcenergy"), "a") as source:
            source.write("# changed\n")
        digests.add(digest_of(package))
    assert len(digests) == 1 + len(used)


def test_bytecode_and_the_look_of_a_table_do_not_outdate_it(tmp_path):
    package = Path(shutil.copytree(ROOT / "hpcenergy", tmp_path / "hpcenergy"))
    before = digest_of(package)
    (package / "analysis/__pycache__").mkdir(exist_ok=True)
    (package / "analysis/__pycache__/new.cpython-399.pyc").write_bytes(b"new")
    (package / "render/__init__.py").write_text("# changed\n")
    assert digest_of(package) == before
