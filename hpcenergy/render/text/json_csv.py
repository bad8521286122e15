"""Results as JSON, and rows as CSV."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence

from hpcenergy.api.columns import Row, field
from hpcenergy.render.text.cells import printable


def as_json(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(names: Sequence[str], rows: Iterable[Row]) -> str:
    """Write these fields of each row. An unknown one is empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    for row in rows:
        values = (field(row, name) for name in names)
        writer.writerow(spreadsheet_text(value) if isinstance(value, str) else value for value in values)
    return text.getvalue().removesuffix("\n")
