"""Simulation studies."""

from typing import Any

from jaxstat.simulation.outcomes import Naming, Outcome
from jaxstat.simulation.result import Simulation, Study
from jaxstat.storage.functions import Label
from jaxstat.storage.kinds import Fields, pictured, pictured_result, same_names


def _as_labels(study: Any, _: bool) -> Fields:
    """A grid may cross functions or distributions. Once the study has run, they only label its settings."""
    settings = [{name: Label(value) for name, value in setting.items()} for setting in study._static.settings]
    return {"settings": settings, "methods": list(map(Label, study._static.methods))}


KINDS = (
    pictured_result(
        "simulation",
        Simulation,
        same_names(Study, "settings has_grid methods has_methods namings seed level"),
        (same_names(Outcome, "coef se df status"), "truth"),
        for_file=_as_labels,
    ),
    pictured("naming", same_names(Naming, "names shape")),
)
