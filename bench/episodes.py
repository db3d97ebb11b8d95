"""Markov environments with known true values: a simulated customer log, and ICU-Sepsis."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import sdss_fast as sf


class Lifecycle:
    """12 to 50 weeks of nothing, mail, push or coupon. A push pays now, but fatigue causes churn."""

    STATE_COLUMNS = ("engagement", "fatigue", "thrift", "reader", "noise")

    def generate_weeks(self, n, seed, policy=None):
        """Yield every week's rows for `n` users. Without a `policy`, actions are uniform."""
        rng = np.random.default_rng(seed)
        users = np.arange(n)
        last_week = rng.integers(12, 51, n)
        state = rng.standard_normal((n, 5)) * [1, 0, 1, 1, 1]
        for week in range(1, 51):
            n_active = len(users)
            rows = pd.DataFrame(state, columns=self.STATE_COLUMNS)
            if policy is None:
                action = rng.integers(4, size=n_active)
            else:
                action = np.broadcast_to(policy(rows), n_active)
            engagement, fatigue, thrift, reader, _ = state.T
            gains = (
                0,
                0.1 + 0.2 * reader,
                0.45 + 0.25 * engagement - 0.15 * fatigue,
                0.4 * thrift - 0.15,
            )
            mean = 1 + 0.4 * engagement - 0.25 * fatigue + np.choose(action, gains)
            reward = mean + rng.normal(size=n_active)
            yield rows.assign(user=users, week=week, action=action, mean=mean, reward=reward)

            engagement = 0.8 * engagement + 0.12 * (action == 3) + 0.5 * rng.normal(size=n_active)
            fatigue = 0.75 * fatigue + np.take([0, 0.15, 0.6, 0], action)
            exogenous = 0.5 * state[:, 3:] + 0.87 * rng.normal(size=(n_active, 2))
            state = np.c_[engagement, fatigue, thrift, exogenous]
            churn_probability = expit(0.7 * fatigue - 0.5 * engagement - 4.6)
            is_retained = (rng.random(n_active) > churn_probability) & (last_week[users] > week)
            users = users[is_retained]
            state = state[is_retained]
            if not len(users):
                return

    def simulate_table(self, n, seed):
        return pd.concat(self.generate_weeks(n, seed), ignore_index=True)

    def load(self, table):
        stage = sf.Stage("action", self.STATE_COLUMNS, 0.25)
        return sf.Trajectories.from_long(
            table, id="user", stage="week", reward="reward", stages=stage
        )

    def compute_value(self, policy, n=200_000):
        """Return the mean total reward of `policy`, which maps a week's rows to actions."""
        return sum(rows["mean"].sum() for rows in self.generate_weeks(n, 10**6, policy)) / n


class Sepsis:
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024): 713 states, 25 treatments, reward 1 for survival."""

    N_STATES = 713
    SURVIVAL_STATE = 714

    def __init__(self):
        archive = np.load(Path(os.environ["SDSS_FAST_DATA"], "icu_sepsis.npz"))
        transitions = archive["transitions"].astype(float)
        self.transitions = transitions / transitions.sum(axis=2, keepdims=True)
        self.initial_distribution = archive["start"][: self.N_STATES]
        self.clinician_policy = archive["clinicians"] / archive["clinicians"].sum(
            axis=1, keepdims=True
        )
        self.feature_names = [f"f{j}" for j in range(archive["features"].shape[1])]
        self.eligibility_columns = {action: f"may get {action}" for action in range(25)}
        is_eligible = self.clinician_policy > 0
        features = pd.DataFrame(archive["features"][: self.N_STATES], columns=self.feature_names)
        eligibility = pd.DataFrame(is_eligible).rename(columns=self.eligibility_columns)
        self.states = features.join(eligibility.assign(state=range(self.N_STATES)))

        values = np.zeros(self.N_STATES)
        rewards = self.transitions[..., self.SURVIVAL_STATE]
        for _ in range(300):  # Value iteration.
            q_values = self.transitions[..., : self.N_STATES] @ values + rewards
            values = q_values.max(axis=1, where=is_eligible, initial=0)
        self.optimal_value = self.initial_distribution @ values
        self.clinician_value = self._solve_value(self.clinician_policy)

    def simulate_table(self, n, seed):
        """Return the long table of `n` ICU stays under the clinicians' policy."""
        rng = np.random.default_rng(seed)
        stay_ids = np.arange(n)
        state = rng.choice(self.N_STATES, n, p=self.initial_distribution)
        flat_transitions = self.transitions.reshape(self.N_STATES * 25, -1)
        steps = []
        while len(stay_ids):
            treatment = _sample_columns(self.clinician_policy, state, rng)
            next_state = _sample_columns(flat_transitions, state * 25 + treatment, rng)
            columns = {
                "stay": stay_ids,
                "step": len(steps) + 1,
                "treatment": treatment,
                "propensity": self.clinician_policy[state, treatment],
                "reward": (next_state == self.SURVIVAL_STATE).astype(float),
            }
            steps.append(pd.DataFrame(columns, index=state))
            is_ongoing = next_state < self.N_STATES
            stay_ids = stay_ids[is_ongoing]
            state = next_state[is_ongoing]
        return pd.concat(steps).join(self.states).reset_index(drop=True)

    def load(self, table):
        eligible = {
            action: column
            for action, column in self.eligibility_columns.items()
            if (table["treatment"] == action).any()
        }
        stage = sf.Stage(
            "treatment", [*self.feature_names, "state"], "propensity", eligible=eligible
        )
        return sf.Trajectories.from_long(
            table, id="stay", stage="step", reward="reward", stages=stage, categorical=["state"]
        )

    def _solve_value(self, action_probabilities):
        transitions = np.einsum("sa,sat->st", action_probabilities, self.transitions)
        bellman_matrix = np.eye(self.N_STATES) - 0.99999 * transitions[:, : self.N_STATES]
        values = np.linalg.solve(bellman_matrix, transitions[:, self.SURVIVAL_STATE])
        return self.initial_distribution @ values

    def compute_value(self, policy):
        """Return the survival probability under `policy`, which maps state rows to treatments."""
        return self._solve_value(np.eye(25)[policy(self.states)])

    def compute_regret(self, policy):
        """Return the normalised regret: 0 for the optimal policy, and 1 for the clinicians'."""
        regret = self.optimal_value - self.compute_value(policy)
        return regret / (self.optimal_value - self.clinician_value)


def _sample_columns(probabilities, rows, rng):
    """Draw one column index from the distribution `probabilities[row]` for every row in `rows`."""
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    cumulative = probabilities[unique_rows].cumsum(axis=1)
    # Adding its index to every row's CDF lets one sorted search serve all rows.
    offset_cdfs = cumulative / cumulative[:, -1:] + np.arange(len(unique_rows))[:, None]
    flat_indices = np.searchsorted(offset_cdfs.ravel(), inverse + rng.random(len(rows)), "right")
    return flat_indices - inverse * probabilities.shape[1]


@cache
def get_environment(name):
    return {"lifecycle": Lifecycle, "sepsis": Sepsis}[name]()
