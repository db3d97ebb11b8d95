from enum import IntEnum

from ..arrays import Array

class ListErrorCode(IntEnum):
    UNKNOWN = -2
    REPEATED = -3
    NOT_LISTED = -4

def find_positions(items: Array, spans: Array, targets: Array, width: int) -> Array: ...
def gather_items(items: Array, spans: Array, out: Array) -> None: ...
def score_items(
    items: Array, spans: Array, loadings: Array, features: Array, effects: Array, out: Array
) -> None: ...
def argmax_items(items: Array, spans: Array, scores: Array) -> Array: ...
