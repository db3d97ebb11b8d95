"""Plots draw the numbers of the fit or estimate that they are given."""

import io

import matplotlib
import numpy as np
import pytest

import sdss_fast as sf
from tests.support.studies import load_study, simulate_trial

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def data():
    return load_study(simulate_trial(1200))


@pytest.fixture(scope="module")
def model(data):
    return sf.SDSS(search="plain", n_restarts=3, random_state=0).fit(data[:600])


@pytest.fixture(scope="module")
def held_out(data):
    return data[600:]


def test_traces_draws_one_line_per_restart(model):
    lines = sf.plots.traces(model).lines
    expected = model.report_.chosen.search.trace.values
    np.testing.assert_array_equal([line.get_ydata() for line in lines[:3]], expected)


def test_values_draws_intervals_and_marks_unreliable_estimates(model, held_out):
    name = "$a^^$"  # Invalid mathtext, so rendering raises unless the name is drawn literally.
    estimates = {name: sf.evaluate(model, held_out), "few": sf.evaluate(model, held_out[:15])}
    axes = sf.plots.values(estimates)
    axes.figure.savefig(io.BytesIO())
    assert tuple(axes.lines[1].get_xdata()) == estimates[name].interval
    assert [text.get_text() for text in axes.texts] == ["unreliable"]


def test_regions_draws_the_recommended_treatments(model, held_out):
    axes = sf.plots.regions(model.regime_, held_out, "age", "marker", stage=2)
    treatment_grid = axes.collections[0].get_array()
    assert treatment_grid[0, 150] == 0
    assert treatment_grid[-1, 150] == 1
    assert [text.get_text() for text in axes.get_legend().texts] == ["augment", "switch"]


@pytest.mark.parametrize("options", [{}, {"clip": 0.3, "n_folds": 3, "random_state": 5}], ids=str)
def test_overlap_uses_the_same_weights_as_evaluate(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    is_treated = rng.random(2000) < 1 / (1 + np.exp(-1.5 * x[:, 0]))
    outcome = rng.normal(size=2000)
    data = sf.Trajectories([x], [is_treated.astype(int)], outcome, sample_weight=rng.random(2000))
    propensity_axes, weight_axes = sf.plots.overlap([1], data, **options)

    diagnostics = sf.evaluate([1], data, **options).diagnostics
    adherent_count = diagnostics.followers[0]
    title = f"{adherent_count:,} followers, {diagnostics.effective_sample_size:,.0f} in effect"
    assert weight_axes.get_title() == title
    assert sum(bar.get_height() for bar in weight_axes.patches) == adherent_count
    assert [text.get_text() for text in propensity_axes.get_legend().texts] == ["got 0", "got 1"]
    box_centres = [box.get_path().vertices[:4, 1].mean() for box in propensity_axes.patches]
    assert min(box_centres[0], box_centres[3]) > 0.6
    assert max(box_centres[1], box_centres[2]) < 0.4
