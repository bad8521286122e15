"""The encodings in which a CSV file may be saved."""

import codecs

import pytest

from hpcenergy.errors import Error
from hpcenergy.store.importers.csv_table import read_text

TEXT = "name,cost\ncaf\u00e9,3 \u20ac\n"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF8, "cp1252"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_every_usual_encoding_gives_the_same_text(tmp_path, mark, encoding):
    (tmp_path / "a.csv").write_bytes(mark + TEXT.encode(encoding))
    assert read_text(tmp_path / "a.csv") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "name", ["\u00b5-step", "\u00c4\u00d6\u00dc\u00df", "\u00b0C", "\u00e9", "a::b<c**>[d]"]
)
@pytest.mark.parametrize("title", ["", "# ----------------\n", "\n\n,,,,,\n", "\u00b5\u00b0C \u20ac\n"])
def test_an_odd_name_or_title_does_not_change_how_a_file_is_decoded(tmp_path, encoding, name, title):
    text = f"{title}id,name,start_ns\n1,{name},1798000000000000000\n"
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [(TEXT.encode("utf-16")[:-1], "it is damaged"), (bytes(8) + b"name\n", "holds zero bytes")],
)
def test_a_damaged_file_is_not_taken_for_another_encoding(tmp_path, data, cause):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(Error, match=cause):
        read_text(tmp_path / "a.csv")
