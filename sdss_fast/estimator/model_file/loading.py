"""Read a fitted estimator from a model file, or from an old pickle."""

import pickle
from pathlib import Path
from typing import Any

from ...files import PathLike
from ..qlearning import QLearning
from ..sdss import SDSS
from .archive import ZIP_SIGNATURE, NewerVersionError, read_archive
from .migration import convert_model
from .regimes import decode_regime
from .reports import decode_report
from .unpickling import UnsupportedPickleError, read_pickle


def load_model(path: PathLike, *, trusted: bool = False) -> SDSS | QLearning:
    """Load a fitted `SDSS` or `QLearning`, without running any code from the file.

    Args:
        path: A file from `save`, or a pickle (protocol 2 or later) from a version without `save`.
        trusted: Allow a pickle to hold objects of other packages, such as your own regressor.
            Loading it can then run arbitrary code. It has no effect on a file from `save`.
    """
    content = Path(path).read_bytes()
    if not content.startswith((ZIP_SIGNATURE, pickle.PROTO)):
        raise ValueError(
            f"{path} is not a model file or an uncompressed pickle. For a regime file, use Regime.load"
        )
    is_archive = content.startswith(ZIP_SIGNATURE)
    try:
        if is_archive:
            return _decode_model(read_archive(content))
        return _decode_model(convert_model(read_pickle(content, trusted)))
    except (NewerVersionError, UnsupportedPickleError) as error:
        raise ValueError(f"{path} {error}") from None
    except Exception as error:  # On damaged input, zipfile and pickle raise nearly any type.
        expected = "a model file" if is_archive else "a pickle from a version without `save`"
        raise ValueError(
            f"{path} is damaged, or is not {expected}: {type(error).__name__}: {error}"
        ) from error


def _decode_model(document: dict[str, Any]) -> SDSS | QLearning:
    """Return the estimator of `document`, whose parameter keys are the documented keywords."""
    regime = decode_regime(document["regime"])
    if document["estimator"] == "q_learning":
        q_learning = QLearning(**document["parameters"])
        q_learning.regime_ = regime
        return q_learning
    if document["estimator"] != "sdss":
        raise ValueError(f"unknown estimator {document['estimator']!r}")
    model = SDSS(**document["parameters"])
    model.regime_ = regime
    model.report_, model.analysis_ = decode_report(document["report"], regime)
    return model
