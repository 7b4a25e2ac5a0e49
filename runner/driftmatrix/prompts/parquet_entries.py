"""The rows of a Parquet prompt file, each with its number."""

import reprlib
from importlib import import_module
from pathlib import Path
from typing import Any

from driftmatrix.errors import InputError
from driftmatrix.extras import install_hint
from driftmatrix.prompts import keys
from driftmatrix.prompts.cells import cell_value, plain_value
from driftmatrix.prompts.excerpt import MAX_BYTES, Entries
from driftmatrix.prompts.unsupported import UNSUPPORTED_KEYS

_BATCH_ROWS = 16
_USED = {
    *(*keys.LABEL_KEYS, *keys.DATA_SET_ID_KEYS, *keys.SYSTEM_KEYS, *keys.TASK_KEYS, *keys.RECORDED_KEYS),
    *(*UNSUPPORTED_KEYS, "attention_mask", "category", "output", "url"),
}


def parquet_entries(path: Path) -> tuple[Entries, bool]:
    """The rows within the first `MAX_BYTES` of the columns that are used, and whether the file goes on after them."""
    try:  # by name, because pyarrow is optional and ships no type information
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow. {install_hint('parquet')}") from None
    batches, size = [], 0
    try:
        # With a buffer, pages are read as they are needed, and not a whole row group at once.
        with path.open("rb") as source, parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            columns = _columns(path, file.schema_arrow.names)
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                batches.append(batch)
                if (size := size + max(batch.nbytes, 128 * batch.num_rows)) > MAX_BYTES:
                    break
            cut = sum(batch.num_rows for batch in batches) < file.metadata.num_rows
    except (OSError, arrow.ArrowException) as error:
        raise InputError(
            f"{path}: cannot be read as Parquet ({str(error).strip()}). "
            "Check that it is the whole file, and not a Git LFS pointer."
        ) from None
    return _rows(path, batches), cut


def _columns(path: Path, names: list[str]) -> list[str]:
    plain = [keys.plain_key(name) for name in names]
    if not (bodies := keys.prompt_keys(plain)):
        raise InputError(
            f"{path}: no prompt among the columns {reprlib.repr(names)}. Call one prompt, messages or input_ids."
        )
    used = [key for key in plain if key in _USED or key in bodies or key.startswith("body.")]
    if twice := [key for key in used if used.count(key) > 1]:
        raise InputError(f"{path}: two columns are called {twice[0]}. Keep one.")
    return [name for name, key in zip(names, plain, strict=True) if key in used]


def _rows(path: Path, batches: list[Any]) -> Entries:
    number = 1
    try:
        for batch in batches:
            columns = [keys.plain_key(name) for name in batch.schema.names]
            for row in batch.to_pylist():
                pairs = zip(columns, row.values(), strict=True)
                yield number, {column: _value(column, value, columns) for column, value in pairs}
                number += 1
    except UnicodeDecodeError:
        raise InputError(f"{path}, from row {number}: a text is not UTF-8. Write the file again as UTF-8.") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}, row {number}: {error}") from None


def _value(column: str, value: object, columns: list[str]) -> object:
    if isinstance(value, bytes) and column in (*keys.BODY_KEYS, *keys.TASK_KEYS, *keys.LABEL_KEYS):
        value = value.decode()  # some writers do not mark their strings as text
    return cell_value(column, value, columns) if isinstance(value, str) else plain_value(value)
