"""Reads Parquet into the same records as the JSONL file that it was made from would give."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.arrow_nulls import without_nulls
from rocm_rl.rollout.data.records import MAX_ROW_LENGTH, FileLayout, Record, row_too_long_at

MAX_BATCH_ROWS = 256
MAX_BATCH_BYTES = 512 << 20
MAX_BINARY_ROW_BYTES = 64 << 20  # in a table with a column of bytes, such as photos


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    row_number = 1
    limit = MAX_ROW_LENGTH
    try:
        file = pyarrow.parquet.ParquetFile(path)
        layout = FileLayout(nested_names=_nested_names(file.schema_arrow))
        if _has_binary_column(file):
            limit = MAX_BINARY_ROW_BYTES
        for batch in _read_batches(file, path, limit):
            _refuse_long_rows(batch, path, limit, first_row=row_number)
            for row in batch.to_pylist():
                fields = {name: without_nulls(value) for name, value in row.items()}
                yield Record(fields, f"row {row_number}", layout=layout)
                row_number += 1
    except MemoryError:
        raise row_too_long_at(path, f"row {row_number} or a later one", limit) from None
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is a damaged Parquet file: {error}") from None


def _has_binary_column(file: Any) -> bool:
    return any(
        column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        for column in file.schema
    )


def _read_batches(file: Any, path: Path, limit: int) -> Iterator[Any]:
    """Yield batches of limited size. A row group of overlong rows is refused before it is read."""
    first_row = 1
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        if not group.num_rows:
            continue
        last_row = first_row + group.num_rows - 1
        columns = [group.column(index) for index in range(group.num_columns)]
        group_bytes = sum(column.total_uncompressed_size for column in columns)
        # Twice the limit, since a character may take several bytes, and pages have headers.
        if group_bytes > 2 * limit * group.num_rows:
            if first_row == last_row:
                raise row_too_long_at(path, f"row {first_row}", limit)
            raise row_too_long_at(path, f"one of rows {first_row} to {last_row}", limit)

        # A value that is stored once may be in every row, so a row may be as large as its group.
        rows_that_fit = MAX_BATCH_BYTES // max(1, group_bytes)
        batch_rows = max(1, min(MAX_BATCH_ROWS, rows_that_fit))
        yield from file.iter_batches(batch_rows, row_groups=[group_index])
        first_row = last_row + 1


def _refuse_long_rows(batch: Any, path: Path, limit: int, first_row: int) -> None:
    if batch.nbytes <= limit:
        return
    for index in range(len(batch)):
        if batch.slice(index, 1).nbytes > limit:
            raise row_too_long_at(path, f"row {first_row + index}", limit)


def _nested_names(schema: Any) -> frozenset[str]:
    """Return the dotted name of each nested field, such as reward_model.ground_truth."""
    names: set[str] = set()
    pending = list(schema)
    while pending:
        field = pending.pop()
        children = [child for child in field.flatten() if child.name != field.name]
        names.update(child.name.casefold() for child in children)
        pending += children
    return frozenset(names)
