from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .column import Column

class ColumnPacker:
    def __init__(self, columns: Sequence[Column]) -> None: ...
    def fill_tiles(
        self, records: NDArray[np.int64], out: NDArray[Any], tile_indices: NDArray[np.int64]
    ) -> NDArray[np.int64]: ...
    def find_integer_ranges(self, begin: int, end: int, limit: int) -> NDArray[np.float64]: ...
