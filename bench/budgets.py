"""Simulated problems with treatment costs and known true values."""

import numpy as np
from scipy.special import expit, softmax
from scipy.stats import norm

import sdss_fast as sf

from . import logs


def choose_within_budget(gains, costs, budget):
    """Return the treatments that maximise the (n, K) `gains` at a mean cost of at most `budget`.

    The Lagrange multiplier of the cost is found by bisection.
    """
    rows = np.arange(len(gains))
    costs = np.broadcast_to(costs, gains.shape)
    lower = 0.0
    upper = 100.0
    for _ in range(20):
        multiplier = (lower + upper) / 2
        choices = (gains - multiplier * costs).argmax(axis=1)
        if costs[rows, choices].mean() > budget:
            lower = multiplier
        else:
            upper = multiplier
    return (gains - upper * costs).argmax(axis=1)


def compute_optimal_gain(gains, costs, budget):
    """Return the mean gain of `choose_within_budget`."""
    return gains[np.arange(len(gains)), choose_within_budget(gains, costs, budget)].mean()


def load_marketing(table):
    """Return a table from `logs.simulate_marketing` as `Trajectories` with costs."""
    covariates = [*logs.NUMERIC_COLUMNS, *logs.LEVEL_COUNTS]
    stage = sf.Stage("offer", covariates, "propensity", cost=dict(enumerate(logs.COSTS)))
    return sf.Trajectories.from_table(table, "revenue", [stage])


class InductionTrial:
    """A two-stage trial. The first course costs 1; the second 4, or 1 after a response."""

    def __init__(self, n, seed):
        rng = np.random.default_rng(seed)
        self.x = rng.standard_normal((n, 5))
        self._response_draws = rng.random(n)
        self._noise = rng.standard_normal((2, n))
        self._logged_treatments = rng.integers(2, size=(2, n))

    def simulate(self, policy):
        """Return histories, treatments, mean outcomes and costs under `policy(stage, history)`."""
        x = self.x
        first = np.asarray(policy(1, x))
        responded = first * (self._response_draws < expit(1 + 1.5 * x[:, 1]))
        history = np.c_[x, first, responded, 0.7 * x[:, 2] + 0.7 * self._noise[0]]
        second = np.asarray(policy(2, history))
        means = x[:, 3] + first * (0.3 + 0.5 * x[:, 0]) + second * (1.5 + history[:, 7])
        return [x, history], [first, second], means, [first, second * (4 - 3 * responded)]

    def simulate_log(self):
        """Return the `Trajectories` under uniformly random treatment."""
        histories, treatments, means, costs = self.simulate(
            lambda stage, _: self._logged_treatments[stage - 1]
        )
        return sf.Trajectories(
            histories,
            treatments,
            means + self._noise[1],
            [0.5, 0.5],
            costs=[{0: 0, 1: 1}, costs[1]],
            cost_unit="hours",
        )

    def compute_value_and_cost(self, policy):
        *_, means, costs = self.simulate(policy)
        return means.mean(), sum(costs).mean()

    def compute_best_split_values(self, budget):
        """Return the myopic and the look-ahead value of the best split of `budget` between stages.

        Both stages know the true effects. The myopic first stage ranks by its direct effect. The
        look-ahead one adds what it lets the second stage gain, at the best of three multipliers.
        """
        x = self.x
        direct_gain = 0.3 + 0.5 * x[:, 0]

        def compute_second_gain(multiplier, cost):
            mean = 1.5 + 0.7 * x[:, 2]
            z = mean / 0.7 - multiplier * cost / 0.7
            return mean * norm.cdf(z) + 0.7 * norm.pdf(z)

        def compute_value(fraction, multiplier):
            response_gain = compute_second_gain(multiplier, 1) - compute_second_gain(multiplier, 4)
            priority = direct_gain + expit(1 + 1.5 * x[:, 1]) * response_gain
            first = priority > max(np.quantile(priority, 1 - min(fraction * budget, 1)), 0)
            treatments = {1: first, 2: np.zeros_like(first)}
            (_, history), _, means, _ = self.simulate(lambda stage, _: treatments[stage])
            gains = np.outer(1.5 + history[:, 7], [0, 1])
            costs = np.outer(4 - 3 * history[:, 6], [0, 1])
            return means.mean() + compute_optimal_gain(gains, costs, budget - first.mean())

        def maximize_value(multipliers):
            return max(
                compute_value(fraction, multiplier)
                for fraction in np.linspace(0, 1, 11)
                for multiplier in multipliers
            )

        return maximize_value([0]), maximize_value([0.5, 1, 1.5])


def simulate_offers(n, seed, design="trial", shape="curved"):
    """Return one-stage data with three treatments that cost 0, 1 and 2, and the (n, 3) true means.

    The gains over treatment 0 are 0.5 + 0.5 x0 + 0.3 (x1^2 - 1) and 1 - 0.4 x2.

    Args:
        design: "trial", "confounded", "clusters" (of 10) or "events" (at rates of 5 to 8%).
        shape: "curved" has all terms, "quadratic" drops the linear ones, "constant" drops both.
    """
    rng = np.random.default_rng(seed)
    rows = np.arange(n)
    cluster = rows // 10
    x = rng.standard_normal((n, 5))
    noise = rng.standard_normal(n)
    linear_scale = 1 if shape == "curved" else 0
    quadratic_scale = 0 if shape == "constant" else 1
    gains = np.c_[
        np.zeros(n),
        0.5 + linear_scale * 0.5 * x[:, 0] + quadratic_scale * 0.3 * (x[:, 1] ** 2 - 1),
        1 - linear_scale * 0.4 * x[:, 2],
    ]
    confounding = 0.5 if design == "confounded" else 0
    probabilities = softmax(np.c_[np.zeros(n), x[:, 0], -x[:, 3]] * confounding, axis=1)
    draws = rng.random(n)
    if design == "clusters":
        draws = draws[cluster]
        noise = (noise + noise[::-1][cluster]) / 2**0.5
    treatment = (probabilities.cumsum(axis=1) < draws[:, None]).sum(axis=1).clip(0, 2)
    if design == "events":
        means = 0.05 + 0.03 * gains.clip(-1.6, 9)
        outcome = (rng.random(n) < means[rows, treatment]).astype(float)
    else:
        means = gains + (x[:, 0] + np.abs(x[:, 3]))[:, None]
        outcome = means[rows, treatment] + noise
    data = sf.Trajectories(
        [x],
        [treatment],
        outcome,
        None if design == "confounded" else [1 / 3],
        costs=[{0: 0, 1: 1, 2: 2}],
        cost_unit="hours",
        cluster=cluster if design == "clusters" else None,
    )
    return data, means
