"""The plot of the regret tables."""

import matplotlib.pyplot as plt

LEARNER_MARKERS = {"SDSS": "o", "ridge": "+", "boosting": "^", "forest": "x"}
MIN_PLOTTED_REGRET = 5e-4  # The axis is logarithmic.


def plot_regrets(rows, path):
    """Plot every learner's regret on the problems in `rows`, and save the figure to `path`."""
    figure, ax = plt.subplots(figsize=(8, 9), layout="constrained")
    names = [row["cells"]["problem"] for row in rows]
    for learner, marker in LEARNER_MARKERS.items():
        regrets = [max(row["cells"][learner], MIN_PLOTTED_REGRET) for row in rows]
        ax.plot(regrets, names, marker, label=learner)
    ax.set(xscale="log", xlabel="regret, or error rate")
    ax.grid(alpha=0.3)
    ax.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(LEARNER_MARKERS))
    figure.savefig(path, dpi=90)
