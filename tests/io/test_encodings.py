"""Character encodings of text files."""

import pytest

import sdss_fast as sf
from tests.support.studies import assert_same_data, load_study


@pytest.mark.parametrize("row", [0, 590])
@pytest.mark.parametrize(
    "cell",
    ["café", "word " * 40_000, 'a "line"\n' * 25_000, "\0"],
    ids=["accent", "long", "lines", "nul"],
)
def test_content_of_an_unused_column_is_ignored(tmp_path, frame, row, cell):
    extended = frame.assign(Größe="")
    extended.loc[row, "Größe"] = cell
    content = "Étude\n" + extended.iloc[:, ::-1].to_csv(index=False, escapechar="\\")
    (tmp_path / "a.csv").write_bytes(content.encode("cp1252"))
    assert_same_data(load_study(tmp_path / "a.csv"), load_study(frame))


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-le"])
def test_non_utf8_file_requires_the_encoding_parameter(tmp_path, frame, encoding):
    frame.loc[590, "sex"] = "é"
    path = tmp_path / "a.csv"
    frame.to_csv(path, encoding=encoding)
    message = r"(stage 1, column 'sex', data row 591|UTF-16).*`encoding`"
    with pytest.raises(ValueError, match=message):
        load_study(path)

    data = load_study(path, encoding=encoding)
    assert_same_data(data, load_study(frame))
    model = sf.QLearning().fit(data)
    assert (model.predict(path, 1, encoding=encoding) == model.predict(frame, 1)).all()


def test_decoding_errors_name_the_encoding(tmp_path, frame):
    path = tmp_path / "a.csv"
    frame.rename(columns={"age": "âge"}).to_csv(path, encoding="cp1252")
    with pytest.raises(ValueError, match=r"no column 'âge'; .*not be utf-8.*`encoding`"):
        load_study(path, [sf.Stage("a1", ["âge"])])
    with pytest.raises(ValueError, match=r"ascii.*`encoding`"):
        load_study(path, [sf.Stage("a1")], encoding="ascii")
    for invalid_encoding in "ansii", "rot13":
        with pytest.raises(ValueError, match="encoding must be like"):
            load_study(path, encoding=invalid_encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_byte_order_mark_determines_the_encoding(tmp_path, frame, encoding):
    content = "\ufeff" + frame.to_csv(sep="\t", index=False)
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    assert_same_data(load_study(tmp_path / "a.txt", id="id"), load_study(frame))
