"""Reading and validating candidate lists and tables of treatment features."""

import json

import numpy as np
import polars as pl
import pytest

import sdss_fast as sf
from tests.support.catalogues import make_offer_study, simulate_offers

LIST_FORMATTERS = {
    "semicolons": ";".join,
    "commas and spaces": ", ".join,
    "bars": "|".join,
    "Python": str,
    "JSON": json.dumps,
    "NumPy's scalars": lambda labels: str(list(np.array(labels))),
    "JSON with escapes": lambda labels: json.dumps(labels).replace("i", r"\u0069"),
    "NumPy": lambda labels: str(np.array(labels)),
    "PostgreSQL": lambda labels: "{" + ",".join(f'"{label}"' for label in labels) + "}",
}


def load_offers(log, items, **options):
    return sf.Trajectories.from_table(log, **make_offer_study(items), **options)


def get_candidates_and_treatments(data):
    return data.stages[0].to_policy_input().candidates.tolist(), data.treatments[0].tolist()


@pytest.mark.parametrize("has_integer_labels", [False, True])
@pytest.mark.parametrize("list_format", LIST_FORMATTERS)
def test_candidate_lists_are_parsed_from_csv(list_format, has_integer_labels, tmp_path):
    log, items, _ = simulate_offers(50)
    log.at[3, "shown"] = [log["item"][3]]
    if has_integer_labels:
        # Remove the prefix "item ".
        items["item"] = items["item"].str[5:].astype(int)
        log["item"] = log["item"].str[5:].astype(int)
        label_type = int if list_format in ("Python", "JSON", "NumPy") else str
        log["shown"] = log["shown"].map(lambda labels: [label_type(label[5:]) for label in labels])
    log.assign(shown=log["shown"].map(LIST_FORMATTERS[list_format])).to_csv(tmp_path / "log.csv")
    items.to_csv(tmp_path / "items.csv", index=False, sep=";", decimal=",")
    data = load_offers(tmp_path / "log.csv", tmp_path / "items.csv")
    expected = get_candidates_and_treatments(load_offers(log, items))
    assert get_candidates_and_treatments(data) == expected


def test_frames_arrays_and_stores_yield_same_candidate_lists(tmp_path):
    log, items, _ = simulate_offers(500)
    padded_lists = [labels + [None] * (6 - len(labels)) for labels in log["shown"]]
    expected = (padded_lists, log["item"].tolist())
    directory = tmp_path / "partitions"
    directory.mkdir()
    for index in range(2):
        log[250 * index : 250 * index + 250].to_parquet(directory / f"{index}.parquet")
    for source in log, pl.from_pandas(log), directory:
        assert get_candidates_and_treatments(load_offers(source, items)) == expected

    for candidates in log["shown"], np.array(padded_lists):
        data = sf.Trajectories(
            [None], [log["item"]], log["y"], candidates=[candidates], treatment_features=[items]
        )
        assert get_candidates_and_treatments(data) == expected

    store = tmp_path / "log.store"
    for _ in range(2):  # The first load writes the store, and the second reuses it.
        assert get_candidates_and_treatments(load_offers(directory, items, store=store)) == expected
    content = bytearray(store.read_bytes())
    content[content.rindex(b'{"version"') - 8000] ^= 1  # Corrupt one bit of the stored items.
    store.write_bytes(content)
    assert get_candidates_and_treatments(load_offers(directory, items, store=store)) == expected


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (
            "shown",
            ["item 1", "item 2"],
            "'shown', row 7: the treatment 'item 0' is not among the candidates",
        ),
        ("shown", ["item 0", "item 0"], "'shown', row 7: the candidate 'item 0' is listed twice"),
        ("shown", ["item 0", "ghost"], "'shown', row 7: the candidate 'ghost' has no row"),
        ("shown", [], "'shown', row 7: the treatment 'item 0' is not among"),
        ("shown", [None, "item 0"], "'shown', row 7: a candidate is empty"),
        ("item", "ghost", "'item', row 7: the treatment 'ghost' has no row"),
        ("item", None, "'item', row 7: the treatment is empty"),
    ],
)
def test_invalid_record_raises_with_stage_column_and_row(column, value, message):
    log, items, _ = simulate_offers(30)
    log.at[7, "item"] = "item 0"
    log.at[7, "shown"] = ["item 0", "item 5"]
    log.at[7, column] = value
    with pytest.raises(ValueError, match=f"stage 1, column {message}"):
        load_offers(log, items)


@pytest.mark.parametrize(
    ("format_csv", "message"),
    [
        (lambda items: items.to_csv(), "Remove any column of row numbers"),
        (lambda items: items.reset_index().to_csv(index=False), "Remove any column of row numbers"),
        (lambda items: items[["item"]].to_csv(index=False), "no features follow"),
        (
            lambda items: items.to_csv(index=False) + "Total,600,3",
            "row 61: 'Total' looks like a row of totals",
        ),
    ],
)
def test_malformed_catalogue_file_raises(format_csv, message, tmp_path):
    log, items, _ = simulate_offers(30)
    (tmp_path / "items.csv").write_text(format_csv(items))
    with pytest.raises(ValueError, match=message):
        load_offers(log, tmp_path / "items.csv")
