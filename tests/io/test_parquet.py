"""Parquet files and directories, as Spark, pandas and Polars write them."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.studies import STAGES, assert_same_data, load_study
from tests.support.table_files import AGE_ONLY_STAGES, write_parquet_directory


def get_dtype(name):
    return pd.ArrowDtype(pa.decimal128(22, 2)) if name == "decimal" else name


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize(
    "dtype_names",
    [
        ("int64", "float64"),
        ("int64", "str"),
        ("float64", "str"),
        ("category", "str"),
        ("int64", "decimal"),
        ("decimal", "str"),
    ],
    ids="-".join,
)
def test_keys_match_across_files_with_different_dtypes(tmp_path, frame, dtype_names, storage):
    frame["site"] = 10**12 + frame.index % 30
    first_dtype, second_dtype = map(get_dtype, dtype_names)
    first_half = frame[:300].astype({"id": first_dtype, "site": first_dtype})
    second_half = frame[300:].astype({"id": second_dtype, "site": second_dtype})
    directory = write_parquet_directory(tmp_path / "a", first_half, second_half)
    data = load_study(directory, id="id", cluster="site", storage=storage)
    assert data.cluster.tolist() == (frame.index % 30).tolist()

    duplicate_row = frame[:1].astype({"id": second_dtype})
    directory = write_parquet_directory(tmp_path / "b", first_half, duplicate_row)
    with pytest.raises(ValueError, match="column 'id', data row 1: the id appears more than once"):
        load_study(directory, id="id", storage=storage)


def test_files_with_different_schemas_load_as_one_table(tmp_path, frame):
    frame["age"] = frame["age"].round()
    frame["a2"] = (frame["a2"] == "switch").astype(int)
    frame.loc[:199, "sex"] = None
    directory = write_parquet_directory(
        tmp_path / "a",
        frame[:200].astype({"age": "int8"}).assign(sex=np.nan),
        frame[200:400].astype({"marker": "str", "a2": "float32"}).assign(unused=1),
        frame[400:].astype({"a2": "str"}).assign(unused=[[1]] * 200),
    )
    assert_same_data(load_study(directory, storage="disk"), load_study(frame))
    with pytest.raises(ValueError, match=r"part-0\.parquet has no column 'unused'"):
        load_study(directory, cluster="unused")


def test_keys_altered_by_the_dtype_of_one_file_raise(tmp_path, frame):
    zero_padded = write_parquet_directory(
        tmp_path / "a", frame.assign(site=7), frame.assign(site="007")
    )
    with pytest.raises(ValueError, match="column 'site', data row 601: '007' starts with 0"):
        load_study(zero_padded, cluster="site")

    rounded = write_parquet_directory(
        tmp_path / "b", frame.assign(site=2**60 + 1), frame.assign(site=2.0**60)
    )
    with pytest.raises(ValueError, match=r"column 'site'.* too long for the floats"):
        load_study(rounded, cluster="site")


def test_non_parquet_file_in_directory_raises_with_its_name(tmp_path, frame):
    directory = write_parquet_directory(tmp_path / "a", frame)
    (directory / "notes.txt").write_text("Exported on Monday")
    with pytest.raises(ValueError, match=r"cannot read .*notes\.txt"):
        load_study(directory)


def test_partitioned_directory_loads(tmp_path, frame):
    frame.to_parquet(tmp_path / "log", partition_cols=["a1"])
    expected = load_study(frame.sort_values("a1", kind="stable"))
    assert_same_data(load_study(tmp_path / "log"), expected)


def test_partition_key_may_also_be_a_column_of_the_files(tmp_path, frame):
    pl = pytest.importorskip("polars")  # The emulated Windows job runs this file without Polars.
    frame["a1"] = (frame["a1"] == "drug").astype(int)
    pl.from_pandas(frame).write_parquet(tmp_path / "log", partition_by="a1")
    expected = load_study(frame.sort_values("a1", kind="stable"))
    assert_same_data(load_study(tmp_path / "log"), expected)


def test_path_below_a_partition_key_loads(tmp_path, frame):
    directory = tmp_path / "run=3" / "log"
    frame.to_parquet(directory, partition_cols=["sex"])
    assert_same_data(load_study(directory), load_study(frame.sort_values("sex", kind="stable")))

    partition = directory / "sex=f"
    partition_rows = frame[frame["sex"] == "f"]
    for path in partition, next(partition.iterdir()):
        for stages in STAGES, AGE_ONLY_STAGES:
            assert_same_data(load_study(path, stages), load_study(partition_rows, stages))


def test_partition_values_are_unescaped_and_may_be_missing(tmp_path, frame):
    frame["sex"] = frame["sex"].map({"f": "a/b c"})
    frame.to_parquet(tmp_path / "log", partition_cols=["sex"])
    covariate = load_study(tmp_path / "log").stages[0].covariates[1]
    assert covariate.levels == ("a/b c",)
    assert covariate.n_missing == frame["sex"].isna().sum()


def test_partition_labels_are_preserved_and_renaming_one_rebuilds_the_store(tmp_path, frame):
    frame["a1"] = np.where(frame["a1"] == "drug", "01", "1")
    directory = tmp_path / "log"
    store_path = tmp_path / "a.store"
    frame.to_parquet(directory, partition_cols=["a1"])
    assert load_study(directory, store=store_path).stages[0].labels.tolist() == ["01", "1"]
    (directory / "a1=01").rename(directory / "a1=0")
    assert load_study(directory, store=store_path).stages[0].labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("format_name", "metadata_file"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/a"),
    ],
)
@pytest.mark.parametrize("directory", ["lake/table", "lake/table/data", "lake"])
def test_transactional_table_raises_with_its_format_name(
    tmp_path, frame, format_name, metadata_file, directory
):
    write_parquet_directory(tmp_path / "lake/table/data", frame)
    metadata_path = tmp_path / "lake/table" / metadata_file
    metadata_path.parent.mkdir()
    metadata_path.write_text("{}")
    with pytest.raises(ValueError, match=f"table is a table in the {format_name} format"):
        load_study(tmp_path / directory)


@pytest.mark.parametrize("key_type", [pa.uuid(), pa.binary(16), pa.binary()], ids=str)
def test_uuid_and_binary_columns_work_as_keys(tmp_path, frame, key_type):
    # The last of the 600 keys repeats the first.
    keys = pa.array([uuid.UUID(int=255 * (i % 599)).bytes for i in range(600)], key_type)
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(frame).append_column("key", keys), path)
    for table in path, pq.read_table(path):
        assert load_study(table, cluster="key").cluster.tolist() == [*range(599), 0]
        with pytest.raises(ValueError, match="the id appears more than once"):
            load_study(table, id="key")

    keys_with_null = pa.array([None, *[bytes(16)] * 599], key_type)
    with pytest.raises(ValueError, match="column 'key', row 0: the key is empty"):
        load_study(pa.table(frame).append_column("key", keys_with_null), cluster="key")


def test_binary_keys_that_differ_only_in_zero_bytes_are_distinct(frame):
    keys = [b"", b"\0", b"\0\0", b"\1", b"\1\0", b"\0\1"]
    data = load_study(frame.assign(key=keys * 100), cluster="key")
    assert data.cluster.tolist() == [*range(6)] * 100


def test_unused_category_levels_are_ignored(tmp_path, frame):
    levels = [*map(str, range(30_000)), "f", "m", "drug", "placebo"]
    categorical = frame.astype(dict.fromkeys(["sex", "a1"], pd.CategoricalDtype(levels)))
    categorical.to_parquet(tmp_path / "a.parquet")
    for table in categorical, pa.table(categorical), tmp_path / "a.parquet":
        assert_same_data(load_study(table), load_study(frame))
