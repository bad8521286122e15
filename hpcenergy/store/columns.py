"""Reading rows that an earlier or a later release stored with other columns."""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import Rows


def known_columns(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    """Return stored rows with just the columns of ``dtype``. A column that the file lacks is 0."""
    if rows.dtype == dtype:
        return rows
    known = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        known[name] = rows[name]
    return known
