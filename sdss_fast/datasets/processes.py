"""The data-generating processes of the simulated studies.

Each `simulate_*` function draws `n_rows` records, assigns their treatments through `simulation`,
and returns their outcomes with shape (n_rows,). Throughout, x and z are standard normal
covariates, and y is the reward of one stage.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array

Policy = Callable[[int, Array], Any]
"""Maps a stage number, from 1, and histories of shape (n_rows, n_features) to treatment codes."""


class Simulation:
    """One simulated sample under a policy, recorded stage by stage.

    Attributes:
        rng: The generator of all random draws of the sample.
        policy: A `Policy`, "logging" or "optimal".
        histories: The covariate matrix of each stage.
        treatments: The assigned treatment codes of each stage.
        propensities: The logging policy's probabilities of `treatments`.
    """

    def __init__(self, seed: int | None, policy: Policy | str) -> None:
        self.rng = np.random.default_rng(seed)
        self.policy = policy
        self.histories: list[Array] = []
        self.treatments: list[Array] = []
        self.propensities: list[Array] = []

    def assign_treatments(self, history: Array, logits: Array, optimal: Array) -> Array:
        """Assign, record and return the treatment codes of the next stage under `policy`.

        Args:
            history: The covariates, with shape (n_rows, n_features).
            logits: The logging policy's softmax logits, with shape (n_rows, n_treatments).
            optimal: The optimal treatment codes, with shape (n_rows,).
        """
        n_rows, n_treatments = logits.shape
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        # Drawn under every policy, so that policies are compared on common random numbers.
        uniform = self.rng.random((n_rows, 1))
        treatment = (probabilities.cumsum(axis=1) < uniform).sum(axis=1).clip(0, n_treatments - 1)
        if self.policy == "optimal":
            treatment = optimal
        elif callable(self.policy):
            stage_number = len(self.histories) + 1
            treatment = np.full(n_rows, self.policy(stage_number, history), dtype=int)
        self.histories.append(history)
        self.treatments.append(treatment)
        self.propensities.append(probabilities[np.arange(n_rows), treatment])
        return treatment


def _generate_unit_vectors(n_vectors: int, n_features: int, seed: int) -> Array:
    """Return random rows of unit length, with shape (n_vectors, n_features)."""
    rng = np.random.default_rng([seed, n_vectors, n_features])
    vectors = rng.standard_normal((n_vectors, n_features))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def simulate_thresholds(simulation: Simulation, n_rows: int) -> Array:
    """Simulate two confounded stages with three treatments and tree-shaped optimal rules.

    The design is adapted from Tao and Wang (2017).
    """
    x = simulation.rng.standard_normal((n_rows, 5))
    noise = simulation.rng.standard_normal((2, n_rows))
    zeros = np.zeros(n_rows)

    optimal = (x[:, 0] > -1) * np.digitize(x[:, 1], [-0.5, 0.5])
    logits = np.c_[zeros, 0.5 - 0.5 * x[:, 2], 0.5 * x[:, 3]]
    treatment = simulation.assign_treatments(x, logits, optimal)
    y = np.exp(1.5 - abs(1.5 * x[:, 0] + 2) * (treatment - optimal) ** 2) + noise[0]

    history = np.c_[x, treatment == 1, treatment == 2, y]
    optimal = (x[:, 2] > -1) * np.digitize(y, [0.5, 3])
    logits = np.c_[zeros, 0.2 * y - 1, 0.5 * x[:, 3]]
    treatment = simulation.assign_treatments(history, logits, optimal)
    return y + np.exp(1.26 - abs(1.5 * x[:, 2] - 2) * (treatment - optimal) ** 2) + noise[1]


def simulate_linear_rule(
    simulation: Simulation, n_rows: int, n_treatments: int, n_stages: int
) -> Array:
    """Simulate linear optimal rules with a nonlinear outcome, which favors direct policy search."""
    rng = simulation.rng
    x = rng.standard_normal((n_rows, 5))
    history = x
    outcome = 5 + 2 * x[:, 0] + x[:, 1] ** 2
    for stage in range(n_stages):
        scores = x @ _generate_unit_vectors(n_treatments, 5, seed=stage).T
        optimal = scores.argmax(axis=1)
        treatment = simulation.assign_treatments(history, np.zeros((n_rows, n_treatments)), optimal)
        regret = scores.max(axis=1) - scores[np.arange(n_rows), treatment]
        y = 2 * np.exp(x[:, 2] - 0.5 - 1.5 * regret) + 0.7 * rng.standard_normal(n_rows)
        outcome += y
        x = rng.standard_normal((n_rows, 5))
        history = np.c_[history, y, x]
    return outcome


def simulate_asymmetric_harms(simulation: Simulation, n_rows: int, n_treatments: int) -> Array:
    """Simulate two confounded stages in which only the optimal treatment has a positive reward.

    Every other treatment has a harm whose size depends on the treatment.
    """
    rng = simulation.rng
    x = rng.standard_normal((n_rows, 5))
    history = x
    outcome = 5 + 2 * x[:, 0] + x[:, 1] ** 2
    for stage in range(2):
        parameter_rng = np.random.default_rng([7, stage, n_treatments])
        offsets, log_harms = parameter_rng.standard_normal((2, n_treatments))
        rule_coefficients = _generate_unit_vectors(n_treatments, 5, seed=9 + stage)
        logging_coefficients = _generate_unit_vectors(n_treatments, 5, seed=20 + stage)
        optimal = (x @ rule_coefficients.T + 0.4 * offsets).argmax(axis=1)
        treatment = simulation.assign_treatments(history, 0.5 * x @ logging_coefficients.T, optimal)
        harm = np.exp(log_harms)[treatment] * (1 + np.tanh(x[:, 3]))
        y = np.where(treatment == optimal, 1 + (x[:, 2] > 0), -harm) + rng.standard_normal(n_rows)
        outcome += y
        x = rng.standard_normal((n_rows, 5))
        history = np.c_[history, y, x]
    return outcome


def simulate_linear_outcome(simulation: Simulation, n_rows: int, n_treatments: int) -> Array:
    """Simulate one stage with a linear outcome, so linear Q-learning is correctly specified."""
    rng = simulation.rng
    x = rng.standard_normal((n_rows, 6))
    scores = x @ _generate_unit_vectors(n_treatments, 6, seed=0).T
    optimal = scores.argmax(axis=1)
    treatment = simulation.assign_treatments(x, np.zeros((n_rows, n_treatments)), optimal)
    return 5 + 2 * x[:, 0] + scores[np.arange(n_rows), treatment] + rng.standard_normal(n_rows)


def simulate_delayed_effect(simulation: Simulation, n_rows: int) -> Array:
    """Simulate two stages in which the first treatment helps only if the second is optimal.

    All outcomes are negative.
    """
    rng = simulation.rng
    x = rng.standard_normal((n_rows, 4))
    optimal = (x[:, 0] > -0.5).astype(int)
    first_treatment = simulation.assign_treatments(x, np.zeros((n_rows, 2)), optimal)

    z = rng.standard_normal((n_rows, 2))
    history = np.c_[x, first_treatment, z]
    optimal = (z @ np.array([[1, -0.5, -0.5], [0, 0.87, -0.87]])).argmax(axis=1)
    second_treatment = simulation.assign_treatments(history, np.zeros((n_rows, 3)), optimal)
    effect = np.where(second_treatment == optimal, 2 * np.tanh(2 * (x[:, 0] + 0.5)), -6)
    return -40 - 3 * x[:, 1] ** 2 + first_treatment * effect + rng.standard_normal(n_rows)


def simulate_nonlinear_rule(simulation: Simulation, n_rows: int) -> Array:
    """Simulate two stages whose optimal rules no linear score can represent."""
    rng = simulation.rng
    logits = np.zeros((n_rows, 3))
    x = rng.standard_normal((n_rows, 10))  # The last five columns are noise.
    optimal = np.digitize(np.hypot(x[:, 0], x[:, 1]), [0.9, 1.5])
    treatment = simulation.assign_treatments(x, logits, optimal)
    y = 2.0 * (treatment == optimal) + np.sin(2 * x[:, 2]) + rng.standard_normal(n_rows)

    scores = x[:, 2:5] ** 2
    treatment = simulation.assign_treatments(np.c_[x, y], logits, scores.argmax(axis=1))
    return y + scores[np.arange(n_rows), treatment] + rng.standard_normal(n_rows)


def simulate_sparse_rule(
    simulation: Simulation, n_rows: int, n_noise_columns: int, n_stages: int = 1
) -> Array:
    """Simulate stages at which two covariates, u and v, determine the best of three treatments.

    The history has four informative covariates and `n_noise_columns` irrelevant ones.
    """
    rng = simulation.rng
    logits = np.zeros((n_rows, 3))
    history = rng.standard_normal((n_rows, 4 + n_noise_columns))
    outcome = history[:, 0] + 0.5 * history[:, 3]
    for stage in range(n_stages):
        first_column = 2 * (stage % 2)
        u = history[:, first_column]
        v = history[:, first_column + 1]
        scores = np.c_[np.zeros(n_rows), u, -0.5 * u + v]
        treatment = simulation.assign_treatments(history, logits, scores.argmax(axis=1))
        outcome = outcome + scores[np.arange(n_rows), treatment] + rng.standard_normal(n_rows)
    return outcome


def simulate_homogeneous_effect(simulation: Simulation, n_rows: int) -> Array:
    """Simulate two stages whose covariates predict the outcome but do not modify the effects."""
    rng = simulation.rng
    logits = np.zeros((n_rows, 3))
    x = rng.standard_normal((n_rows, 12))  # The last ten columns are noise.
    first_treatment = simulation.assign_treatments(x, logits, optimal=np.full(n_rows, 1))
    y = x[:, 0] + 0.5 * (first_treatment == 1) + rng.standard_normal(n_rows)

    history = np.c_[x, first_treatment == 1, first_treatment == 2, y]
    second_treatment = simulation.assign_treatments(history, logits, optimal=np.full(n_rows, 2))
    return y + x[:, 1] + 0.5 * (second_treatment == 2) + rng.standard_normal(n_rows)
