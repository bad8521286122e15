"""Reading an amount of work from an expression or a log."""

import os

import pytest

from hpcenergy import Error
from hpcenergy.system.work import compiled, parse_work, required_text, works_in_log


@pytest.mark.parametrize(
    ("text", "work"), [("5e8", 5e8), (" 2**3 ", 8), ("2*3^2", 18), ("(64+2)^2/4", 1089), ("1_000", 1000)]
)
def test_work_may_be_arithmetic(text, work):
    assert parse_work(text) == work


@pytest.mark.parametrize(
    "text",
    ["", "0", "1-2", "1/0", "nan", "1e999", "9^9^9", "1,000", "True", "2j", "len('a')", "-" * 9000 + "1"],
    ids=lambda text: text[:10],
)
def test_anything_else_is_not_work(text):
    with pytest.raises(Error, match="not a positive number"):
        parse_work(text)


@pytest.mark.parametrize(
    ("log", "pattern", "works"),
    [
        (b"grid 64 x 32, 10 steps\n", r"(\d+) x (\d+), (\d+)", [20480]),
        (b"cells: 1,048,576\n", r"cells: (\S+)", [1048576]),
        (b"cells: 1.5D+08\n", r"cells: (\S+)", [1.5e8]),
        (b"cells: 12.\n", r"cells: (\d+)", [12]),
        (b"cells,100,200\n", r"cells,(\d+),", [100]),
        (b"cells: 12   \r\ncells: 13\rcells: 14", r"^cells: (\d+)$", [12, 13, 14]),
        (b"\xff caf\xe9\ncells: 12\n", r"cells: (\d+)", [12]),
        ("cells: 12\n".encode("utf-8-sig"), r"^cells: (\d+)", [12]),
        ("cells: 12\n".encode("utf-16"), r"^cells: (\d+)", [12]),
        ("\ufeffcells: 12\n".encode("utf-16-be"), r"^cells: (\d+)", [12]),
        ("cells: 12\n".encode("utf-32"), r"^cells: (\d+)", [12]),
        (b"\0\0\0\0\0cells: 12\n", r"cells: (\d+)", [12]),
        (b"a\0b\0\ncells: 12\n", r"cells: (\d+)", [12]),
    ],
)
def test_logs_are_read_as_programs_and_editors_write_them(tmp_path, log, pattern, works):
    (tmp_path / "log").write_bytes(log)
    assert works_in_log(str(tmp_path / "log"), pattern) == works


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_is_read_line_by_line_before_it_ends(encoding):
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as pipe:
        pipe.write("cells: 12\ncells: many\n".encode(encoding))
        with pytest.raises(Error, match="line 2: --work-pattern matched 'many'"):
            works_in_log(f"/dev/fd/{reading}", r"cells: (\S+)")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"^did (\d+) cells?", b" cell"),
        ("one|two", b""),
        ("(?i)step", b""),
        ("(?x) a b", b"ab"),
        ("é+x", b"x"),
    ],
)
def test_the_text_that_a_search_first_looks_for_is_in_every_match(pattern, text):
    assert required_text(compiled(pattern, "--phase")) == text


@pytest.mark.parametrize("number", ["1,048,576", "1.5e9", "2e+09"])
@pytest.mark.parametrize("pattern", [r"did (\d+)", r"(\d+) cells"])
def test_a_pattern_that_catches_part_of_a_number_is_refused(tmp_path, number, pattern):
    (tmp_path / "log").write_text(f"did {number} cells\n")
    with pytest.raises(Error, match="only part of"):
        works_in_log(str(tmp_path / "log"), pattern)
