"""Sizes that bound memory. Read them as `limits.NAME`, so that tests can shrink them."""

BLOCK_BYTES = 2 << 20
BATCH_BYTES = 4 << 20
BATCH_ROWS = 1 << 18  # where rows are small, their numbers take more room than they do
HEAD_BYTES = 64 << 10

MAX_ROW_BYTES = 64 << 20
MAX_COLUMNS = 100_000
MAX_SPARSE_COLUMNS = 1000
MAX_NESTING = 60
# Each takes 60 bytes or more in Python, however short its text is.
MAX_JSON_PARTS = 2_000_000


def check_width(columns: int, label: str) -> None:
    """Refuse more columns than a table may have."""
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"{label} has more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Store long vectors as one list column, or as an array in a .npy file."
        )


def check_density(columns: int, rows: int, values: int, label: str) -> None:
    """Refuse records whose keys are data: each absent one would take time and room in each row."""
    if columns > MAX_SPARSE_COLUMNS and 100 * values < columns * rows:
        raise ValueError(
            f"{label} has {columns:,} keys, and a record has under 1% of them. Such a table may "
            f"have {MAX_SPARSE_COLUMNS:,}, which is the limit. Pass raw=True to Table for the "
            "records as they are, or choose with columns=."
        )


def row_too_long(where: str) -> ValueError:
    """Return the error for a row of text past the limit."""
    return ValueError(
        f"{where}: the row is longer than {MAX_ROW_BYTES >> 20} MiB, which is the limit. "
        "Check that its quotes close, or store the data as Parquet."
    )
