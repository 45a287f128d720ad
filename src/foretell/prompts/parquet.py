"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError
from foretell.prompts.columns import Columns, column_key

_BATCH_ROWS = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[tuple[int, object]]:
    """Rows are numbered from 1, and are as JSON would hold them: dates become text."""
    try:
        from pyarrow import parquet
    except ImportError:
        raise ForetellError('Parquet is an extra: pip install "foretell[parquet]"') from None
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        if "body" not in (names := [*map(column_key, file.schema_arrow.names)]):
            columns.check(names, "it")
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield number, json.loads(json.dumps(row, default=str), object_hook=_without_nulls)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A Parquet struct has every field that any row has."""
    return {name: value for name, value in fields.items() if value is not None}
