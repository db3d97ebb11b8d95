"""Small valid tables for the targets' seeds."""

from typing import Any

import numpy as np

ROW_COUNT = 120
TREATMENT_FEATURES = {"item": ["a", "b", "c"], "price": [1.0, 2.5, 4.0], "kind": ["u", "v", "u"]}


def generate_table() -> dict[str, Any]:
    """Return a table with every kind of column. It is wide, or long by `person` and `visit`."""
    rng = np.random.default_rng(0)
    index = np.arange(ROW_COUNT)
    age = rng.normal(50, 10, ROW_COUNT).round(1)
    treatments = rng.choice(["a", "b", "c"], ROW_COUNT)
    return {
        "id": index,
        "person": index // 3,
        "visit": index % 3,
        "age": age,
        "marker": np.where(index % 9, rng.normal(size=ROW_COUNT).round(2), np.nan),
        "sex": rng.choice(["f", "m"], ROW_COUNT),
        "site": np.array([f"s{number}" for number in index % 40]),
        "day": np.datetime64("2024-01-01") + index % 2,
        "flag": rng.integers(2, size=ROW_COUNT),
        "well": np.where(index % 5, "no", "yes"),
        "shown": np.where(treatments == "c", "a;b;c", "a;b"),
        "a1": treatments,
        "a2": rng.integers(2, size=ROW_COUNT),
        "p": np.full(ROW_COUNT, 0.5),
        "time": rng.uniform(1, 9, ROW_COUNT).round(1),
        "y": ((treatments == "a") * (age - 50) + rng.normal(size=ROW_COUNT)).round(2),
    }


def format_csv(table: dict[str, Any]) -> str:
    rows = [list(table), *zip(*table.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)
