"""Selection of the reader from a file's name, and errors for unsupported formats."""

import gzip
import pickle
import zipfile

import pandas as pd
import pytest

from tests.support.studies import assert_same_data, load_study


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize(
    "file_name", ["a.csv", "a.tsv", "a.csv.gz", "a.parquet", "a.xlsx", "it's [1]*.csv"]
)
def test_supported_file_matches_the_frame(tmp_path, frame, file_name, storage):
    path = tmp_path / file_name
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".xlsx":
        with pd.ExcelWriter(path) as writer:
            pd.DataFrame({"notes": ["read me"]}).to_excel(writer, sheet_name="About")
            frame.to_excel(writer, sheet_name="Data", index=False, startrow=2)
    else:
        frame.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    assert_same_data(load_study(path, id="id", storage=storage), load_study(frame))


@pytest.mark.parametrize("file_name", ["a.feather", "a.pkl", "a.zip", "a.rds.gz", "a.csv"])
def test_unsupported_binary_format_raises_with_file_name(tmp_path, frame, file_name):
    path = tmp_path / file_name
    if path.suffix == ".feather":
        frame.to_feather(path)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.csv", frame.to_csv())
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(pickle.dumps(frame)))
    else:
        path.write_bytes(pickle.dumps(frame))
    with pytest.raises(ValueError, match=f"{file_name} has a binary format that is not supported"):
        load_study(path)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta", "sav", "sas7bdat", "xpt"])
def test_content_that_does_not_match_the_suffix_raises(tmp_path, frame, suffix):
    path = tmp_path / f"a.{suffix}"
    frame.to_csv(path)
    with pytest.raises(ValueError, match=f"cannot read .*a.{suffix}"):
        load_study(path)
