"""Helpers for the tests that write a table to a file and read it back."""

import pyarrow as pa
import pyarrow.parquet as pq

import sdss_fast as sf
from tests.support.studies import load_study

AGE_ONLY_STAGES = [sf.Stage("a1", ["age"])]


def write_table(frame, path):
    """Write `frame` in the format that the suffix of `path` names, and return `path`.

    Parquet is written as Spark does: with INT96 timestamps and without an Arrow schema.
    """
    if path.suffix == ".parquet":
        pq.write_table(
            pa.table(frame), path, use_deprecated_int96_timestamps=True, store_schema=False
        )
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False)
    return path


def write_parquet_directory(directory, *frames):
    """Write one Parquet file per frame, plus Spark's marker files, and return `directory`."""
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        pq.write_table(pa.table(frame), directory / f"part-{index}.parquet")
    (directory / "_SUCCESS").touch()
    (directory / ".part-0.parquet.crc").touch()
    return directory


def load_treatment_labels(table, optional=True, **options):
    """Load `table` as a one-stage study, and return the labels found in column "a1"."""
    data = load_study(table, [sf.Stage("a1", ["age"], optional=optional)], **options)
    return data.stages[0].labels.tolist()
