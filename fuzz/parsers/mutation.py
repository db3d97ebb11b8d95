"""Structural mutations of JSON-like documents and of tokenized text."""

import copy
import json
import math
import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

_BOUNDARY_VALUES: list[Any] = [
    *(None, True, False, "", "x", "1", "\0", "é", "~x", ",", "NA"),
    *(0, 1, -1, 2, 3, -2, 255, 2**15, 2**31, 2**40, 2**63, 10**30, 10**400),
    *(0.0, 0.5, 1.0, -1.5, 1e-320, 1e18, 1e308, math.inf, -math.inf, math.nan),
    *(
        [],
        [[]],
        [0],
        [None],
        ["x"],
        [[0.5]],
        [{}],
        {},
        {"x": 1},
        {"": 1},
        {"x": []},
        {"x": {}},
        {"0": [1]},
    ),
]
_MAX_SAMPLED_ITEMS = 3  # per list, so that long arrays do not absorb all mutations


def _iterate_slots(node: Any, rng: Random) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) for the descendants of `node`."""
    keys: Sequence[Any] = []
    if isinstance(node, dict):
        keys = list(node)
    elif isinstance(node, list):
        keys = rng.sample(range(len(node)), min(len(node), _MAX_SAMPLED_ITEMS))
    for key in keys:
        yield node, key
        yield from _iterate_slots(node[key], rng)


def _perturb_value(value: Any, rng: Random) -> Any:
    """Return a nearby value of the same type."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return rng.choice([value + 1, value - 1, -value, value * 2, value + 4096])
    if isinstance(value, list):
        return rng.choice([value[1:], value[:-1], value[::-1], value + value[-1:]])
    if isinstance(value, str):
        return rng.choice([value.upper(), value[1:], f" {value}", value * 2])
    return value


def mutate_document(document: Any, rng: Random, extra_entries: dict[str, list[Any]]) -> None:
    """Change one value, type, shape or key of `document` in place.

    `extra_entries` maps keys that the seeds may lack to plausible values.
    """
    slots = list(_iterate_slots(document, rng))
    if not slots:
        return
    container, key = rng.choice(slots)
    donor, donor_key = rng.choice(slots)
    extra_key = rng.choice(list(extra_entries))
    match rng.randrange(8):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(donor[donor_key])
        case 2:
            container[key] = rng.choice([[container[key]], {"x": container[key]}])
        case 3 if isinstance(container, dict):
            container[extra_key] = copy.deepcopy(rng.choice(extra_entries[extra_key]))
        case 3 | 4 | 5:
            container[key] = _perturb_value(container[key], rng)
        case _:
            container[key] = copy.deepcopy(rng.choice(_BOUNDARY_VALUES))


def mutate_json(data: bytes, rng: Random, extra_entries: dict[str, list[Any]]) -> bytes:
    """Apply `mutate_document` to the JSON text `data`, unless it is not valid JSON."""
    try:
        document = json.loads(data)
        mutate_document(document, rng, extra_entries)
        return json.dumps(document).encode()
    except (ValueError, RecursionError):
        return data


def mutate_tokens(data: bytes, rng: Random, vocabulary: Sequence[str]) -> bytes:
    """Insert, replace, delete or repeat one number, word or punctuation mark of `data`."""
    tokens = re.findall(r"(?s)\d+|[^\W\d]+|.", data.decode(errors="surrogateescape"))
    index = rng.randrange(len(tokens) + 1)
    number = str(rng.randrange(10 ** rng.randint(1, 4))).zfill(rng.randint(1, 3))
    repeat_count = rng.choices([0, 2, 30_000], [100, 100, 1])[0]  # The last finds slow patterns.
    match rng.randrange(4):
        case 0:
            tokens.insert(index, rng.choice(vocabulary))
        case 1:
            tokens[index : index + 1] = [rng.choice(vocabulary)]
        case 2:
            tokens[index : index + 1] = [number]
        case _:
            tokens[index : index + 1] *= repeat_count
    return "".join(tokens).encode(errors="surrogateescape")
