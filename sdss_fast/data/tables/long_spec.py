"""The options that are specific to long tables, and the handling of absorbing treatments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from ...arrays import Array
from ...io.errors import SourceLocation, raise_for_invalid_rows
from ...io.labels import make_label_array
from ...io.table import CategoricalColumn, NumericColumn, Table
from ..conditions import Condition, normalize_condition, to_list
from ..labels import map_labels_to_codes
from ..stage import Stage
from ..study import StudySpec
from .long_index import LongTableIndex


@dataclass(frozen=True)
class LongTableSpec:
    """The arguments of `Trajectories.from_long`, which documents them, that `StudySpec` lacks."""

    stage_column: str
    has_rewards: bool
    discount: float = 1.0
    cut_off: Condition | None = None
    absorbing: Any = ()

    def validate(self, study: StudySpec) -> None:
        """Raise if an option is invalid, or is incompatible with `study`."""
        if not self.stage_column or not isinstance(self.stage_column, str) or not study.id:
            raise ValueError(
                f"a long table needs the names of its id and stage columns, not {study.id!r} and {self.stage_column!r}"
            )
        is_number = isinstance(self.discount, Real) and not isinstance(self.discount, bool)
        if not is_number or not 0 < self.discount <= 1:
            raise ValueError(f"discount must be above 0 and at most 1, not {self.discount!r}")
        if not isinstance(self.cut_off, str | Mapping | None) or self.cut_off in ("", {}):
            raise ValueError(
                f"cut_off must be a column name or {{column: value}}, not {self.cut_off!r}"
            )
        if any(isinstance(label, list | Mapping) for label in to_list(self.absorbing)):
            raise ValueError(
                f"absorbing must be a treatment or a list of treatments, not {self.absorbing!r}"
            )
        if study.survival and (self.discount < 1 or self.has_rewards):
            raise ValueError("a Survival is the `outcome`, and takes no discount")
        if self.cut_off and (len(study.stages) > 1 or not self.has_rewards):
            raise ValueError(
                "`cut_off` needs `reward`, and one Stage for all stages. Otherwise declare those "
                "people with `dropout`"
            )
        cut_off_columns = set(normalize_condition(self.cut_off)) - {self.stage_column}
        for stage in study.stages:
            for name in (*stage.covariates, *stage.adjust_for):
                if name in cut_off_columns:
                    raise ValueError(
                        f"column {name!r} is used by `cut_off`, so it is not known before a decision"
                    )


def apply_absorbing_treatments(
    study: StudySpec, table: Table, index: LongTableIndex, absorbing: Any
) -> tuple[StudySpec, Table]:
    """Return `study` and `table` with the `absorbing` treatments expressed as eligibility conditions.

    For each label in `absorbing`, the table gets a 0/1 column "<label> started", which marks the
    rows after a person first received it. Those rows are ineligible for all other treatments.
    """
    absorbing_labels = [] if absorbing is None else to_list(absorbing)
    if not absorbing_labels:
        return study, table
    treatment_name = study.stages[0].treatment
    treatments = table.columns[treatment_name]
    if any(
        stage.treatment != treatment_name or stage.treatment_features is not None
        for stage in study.stages
    ):
        raise ValueError("`absorbing` needs one column of treatments, without `treatment_features`")
    assert isinstance(treatments, CategoricalColumn)
    labels = make_label_array(treatments.levels)
    location = table.locate_column(treatment_name, 1)._replace(row_stages=index.stage_index + 1)
    columns = dict(table.columns)
    indicator_names = {}
    for code in map_labels_to_codes(dict.fromkeys(absorbing_labels), labels, "absorbing"):
        indicator_name = f"{treatments.levels[code]} started"
        indicator_names[code] = indicator_name
        columns[indicator_name] = _build_started_indicator(treatments, code, index, location)
    stages = [
        _restrict_eligibility(stage, treatments, labels, indicator_names) for stage in study.stages
    ]
    return replace(study, stages=stages), replace(table, columns=columns)


def _build_started_indicator(
    treatments: CategoricalColumn, code: int, index: LongTableIndex, location: SourceLocation
) -> NumericColumn:
    """Return a 0/1 column of the rows after the person first received the treatment `code`.

    Raise if such a row has a different treatment.
    """
    is_started = index.mark_subsequent_rows(treatments.values == code)
    is_stopped = is_started & (treatments.values != code) & (treatments.values >= 0)
    raise_for_invalid_rows(
        location,
        len(is_stopped),
        lambda batch: is_stopped[batch],
        f"{treatments.levels[code]!r} was started earlier, and is `absorbing`, so it cannot be stopped",
    )
    return NumericColumn(is_started.astype(np.float32)[:, None], is_started.mean())


def _restrict_eligibility(
    stage: Stage, treatments: CategoricalColumn, labels: Array, indicator_names: Mapping[int, str]
) -> Stage:
    """Return `stage` with each treatment eligible only if no other absorbing one was started.

    `labels` is `treatments.levels` as an array. `indicator_names` maps the code of each absorbing
    treatment to the name of its "started" column.
    """
    user_conditions = map_labels_to_codes(stage.eligible or {}, labels, "eligible")
    eligible = {}
    for code, label in enumerate(treatments.levels):
        condition = normalize_condition(user_conditions.get(code))
        for absorbing_code, indicator_name in indicator_names.items():
            if absorbing_code != code:
                condition[indicator_name] = 0
        if condition:
            eligible[label] = condition
    return replace(stage, eligible=eligible)
