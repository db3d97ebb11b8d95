"""Extract (quantity, flat list of values) pairs from fitted models and estimates."""

import math

import numpy as np

from .records import CANDIDATE_NAMES

PREDICTION_ROWS = 40
SCORE_ROWS = 4


def flatten(values):
    return np.ravel(values).tolist()


def sum_columns(matrix):
    """Return each column's exact sum of finite entries, which covers the rows that are not stored."""
    return [math.fsum(column[np.isfinite(column)]) for column in np.asarray(matrix, float).T]


def add_prefix(prefix, quantities):
    for name, values in quantities:
        yield f"{prefix} {name}", values


def extract_matrix(name, matrix):
    yield f"{name} head", flatten(matrix[:SCORE_ROWS])
    yield f"{name} sums", sum_columns(matrix)


def extract_frame(name, frame):
    """Yield the numeric columns. Rows go by position, because their labels are display text."""
    for column, values in frame.select_dtypes("number").items():
        yield f"{name} {column}", flatten(values)


def extract_predictions(model, history, stages=(1,)):
    for stage in stages:
        yield f"stage {stage} predictions", flatten(model.predict(history, stage)[:PREDICTION_ROWS])
        yield from extract_matrix(f"stage {stage} scores", model.decision_function(history, stage))


def extract_fit(model, history, stages=(1,)):
    """Yield the candidates of an `SDSS` model, and its predictions for `history` at `stages`."""
    candidates = model.report_.candidates
    yield "chosen index", [index for index, candidate in enumerate(candidates) if candidate.chosen]
    yield "chosen kind", [model.report_.chosen.kind]
    yield "records used", [int(model.report_.n_records_used)]
    yield "rule count", [model.regime_.n_stages]
    yield CANDIDATE_NAMES, [candidate.name for candidate in candidates]
    yield "candidate kinds", [candidate.kind for candidate in candidates]
    yield "candidate values", flatten([candidate.held_out_value for candidate in candidates])
    yield "candidate std_errors", flatten([candidate.std_error for candidate in candidates])
    # Held-out values change only with recommendations, and scores with any weight.
    scores = (candidate.regime.decision_function(history, stages[-1]) for candidate in candidates)
    yield "candidate score sums", [math.fsum(sum_columns(np.abs(matrix))) for matrix in scores]
    yield from extract_predictions(model, history, stages)


def extract_effects(model, history, stages=(1,)):
    """Yield the effects, the importance and the leaf gains of an `SDSS` model."""
    for stage in stages:
        yield from extract_matrix(f"stage {stage} effects", model.effects(history, stage))
    yield from extract_frame("importance", model.report_.importance.to_frame())
    yield from extract_frame("leaves", model.report_.leaves.to_frame())


def extract_estimate(name, estimate):
    yield from extract_frame(name, estimate.to_frame())
    diagnostics = estimate.to_dict()["diagnostics"]
    followers = diagnostics.pop("followers")
    yield f"{name} diagnostics", flatten([*diagnostics.values(), followers[0], followers[-1]])
    yield f"{name} repeats", [estimate.repeats]
    if estimate.subgroups:
        yield from extract_frame(f"{name} subgroup", estimate.subgroups.to_frame())
        yield f"{name} subgroup tests", flatten(list(estimate.subgroups.p_values.values()))


def extract_modifiers(modifiers):
    yield from extract_frame("modifiers", modifiers.to_frame())
    yield "modifiers tests", flatten([modifiers.p_value, modifiers.linear_p_value])


def extract_embedded(name, embedded):
    yield from extract_frame(name, embedded.to_frame())
    yield from extract_frame(f"{name} contrast", embedded.contrasts())
    yield f"{name} test", flatten(embedded.p_value)
