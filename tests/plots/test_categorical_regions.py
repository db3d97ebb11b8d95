"""`plots.regions` with a categorical covariate on an axis."""

import matplotlib
import numpy as np

import sdss_fast as sf
from tests.support.survival import simulate_smart

matplotlib.use("Agg")


def test_regions_plot_shows_treatment_for_each_category():
    table = simulate_smart(600, 0)
    table["site"] = np.take(["north", "south", "west"], np.arange(600) % 3)
    table["y"] = table["a1"] * ((table["site"] == "south") - 0.5) + 0.1 * table["x3"]
    data = sf.Trajectories.from_table(table, "y", [sf.Stage("a1", ["x1", "site"], 0.5)])
    ax = sf.plots.regions(sf.QLearning().fit(data), data, "site", "x1")
    labels = [label.get_text() for label in ax.get_xticklabels()]
    treatments = ax.collections[0].get_array()[150]
    assert dict(zip(labels, treatments, strict=True)) == {"north": 0, "south": 1, "west": 0}
