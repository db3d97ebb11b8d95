"""An objective over partitions held by Dask workers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array
from ..scaled import ScaledArray, ScaledEvaluation
from .base import BaseObjective
from .objective import Objective


def _describe_partition(partition: Objective | None) -> Any:
    """Return the record count and the parameter layout of `partition`, or None if it is empty."""
    if partition is None:
        return None
    layout = (partition.shapes, partition.n_levels, partition.n_treatment_terms)
    return partition.n_records, layout


def _evaluate_partition(partition: Objective, thetas: Array) -> ScaledEvaluation:
    return partition.compute_scaled_value_and_grad(thetas)


class DistributedObjective(BaseObjective):
    """The SDSS objective over records that are partitioned among Dask workers.

    J is a mean over records, so only thetas and gradients are transferred. Dask schedules the work,
    and packs a lost worker's partitions again.

    Args:
        parts: Futures of an `Objective` for each partition, or of None for an empty one.
        client: The `distributed.Client` that they belong to.
    """

    def __init__(self, parts: Sequence[Any], client: Any) -> None:
        descriptions = client.gather(client.map(_describe_partition, parts))
        self._client = client
        self._partitions = [
            future for future, description in zip(parts, descriptions, strict=True) if description
        ]
        record_counts, layouts = zip(*filter(None, descriptions), strict=True)
        if any(layout != layouts[0] for layout in layouts):
            raise ValueError(
                "the partitions differ in their features, treatments or levels; "
                "pass n_treatments and n_levels to each"
            )
        shapes, n_levels, n_treatment_terms = layouts[0]
        super().__init__(shapes, n_levels, n_treatment_terms)
        self.n_records = sum(record_counts)
        self._partition_weights = np.array(record_counts) / self.n_records

    def value_and_grad(self, theta: ArrayLike) -> tuple[Any, Array]:
        """Return J and its gradient, in float64, for one `theta` or for each row of a batch."""
        thetas = np.array(theta, np.float64, ndmin=2)
        if thetas.shape[1:] != (self.size,):
            raise ValueError(f"theta has shape {np.shape(theta)}, but needs {self.size} entries")
        values, gradients = self.compute_scaled_value_and_grad(thetas).to_float()
        return (values, gradients) if np.ndim(theta) == 2 else (float(values[0]), gradients[0])

    def compute_scaled_value_and_grad(
        self, thetas: Array, n_records: None = None
    ) -> ScaledEvaluation:
        """Return J and its gradient for each row of `thetas`.

        The sum is in partition order, so it does not depend on which worker holds which partition.
        """
        futures = self._client.map(
            _evaluate_partition, self._partitions, thetas=thetas.copy(), pure=False
        )
        results = self._client.gather(futures)
        exponents = np.max([result.exponents for result in results], axis=0)
        values = ScaledArray(np.zeros(len(thetas)), exponents)
        gradients = np.zeros(thetas.shape)
        for weight, result in zip(self._partition_weights, results, strict=True):
            values = values.add(
                ScaledArray(weight * result.values.mantissa, result.values.exponent)
            )
            exponent_shifts = result.exponents - exponents
            gradients += np.ldexp(weight * result.gradients, exponent_shifts[:, None])
        return ScaledEvaluation(values, gradients, exponents)

    def run_minibatch_steps(self, *_: Any) -> int:
        raise ValueError("a DistributedObjective takes full-sample steps, so it has no batch_size")
