"""Families: a built-in one by name, and a user's by its functions."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from jaxstat.backend import Array, allowing
from jaxstat.errors import DataError
from jaxstat.families import CustomFamily, Family, GLMFamily, get_family
from jaxstat.families.custom import stage_family
from jaxstat.families.staging import Staged
from jaxstat.storage.functions import Absent, Supplied
from jaxstat.storage.kinds import Fields, Kind, fields_of, same_names

ROLES = ("loglik", "mean", "variance", "sample")

_FAMILY = same_names(Family, "loglik extra mean variance sample")
_STEPS = np.array([-2.1, -0.7, 0, 0.4, 1.3, 2.9])
"""From the predictor at the columns' means: where a family's functions are tried."""
_RESPONSES = np.array([0, 1, 1, 0, 2, 5.0])


def users_function(program: Staged | Absent) -> Any:
    """Inside the adapters that give it positional arguments."""
    function = program if isinstance(program, Absent) else program._recipe[1]
    while isinstance(function, partial) and getattr(function.func, "__module__", "").startswith("jaxstat."):
        function = function.args[0]
    return function


def traced_alike(role: str, program: Staged | Absent, trace: Callable[[Any], Staged]) -> Supplied:
    """The program's function, which is pickled only if it would `trace` as it did at the fit."""

    def check(function: Any) -> None:
        if _digests(trace(function)) != _digests(program):
            raise pickle.PicklingError(f"a variable that {role} reads has changed since the fit; fit again")

    return Supplied(role, users_function(program), check)


def _digests(program: Any) -> list[str]:
    """Of what it computes, and of the derivatives that the user's own rules give."""
    rules = program._derivatives if isinstance(program._derivatives, tuple) else ()
    return [key.digest for key in (program._key, *rules)]


def check_reproduces(role: str, found: Array, stored: Array, dtype: np.dtype) -> None:
    tolerance = float(np.finfo(dtype).eps) ** 0.5
    known = np.isfinite(stored)
    if np.shape(found) != np.shape(stored) or not np.allclose(
        np.where(known, found, 0), np.where(known, stored, 0), tolerance, tolerance
    ):
        raise DataError(
            f"the function given for {role!r} does not reproduce the stored fit: it is another function, or a "
            "variable that it reads has another value"
        )


@contextmanager
def wrong_arguments(title: str, advice: str = "") -> Iterator[None]:
    """Around the tracing of a function that the caller gave back, whose errors are not the file's."""
    try:
        yield
    except (TypeError, LookupError, AttributeError) as error:
        raise DataError(
            f"the function given for {title} does not reproduce the stored fit, as it cannot take its arguments: "
            f"{error!r}{advice}"
        ) from error


def trial_values(family: Any, coef: np.ndarray) -> dict[str, np.ndarray]:
    """What each function that it has gives near the estimate, at no row of the data. Its parameters are bound."""
    eta, y = (coef[..., :1] + _STEPS).astype(coef.dtype), _RESPONSES.astype(coef.dtype)
    present = {role for role, program in family.programs.items() if not isinstance(program, Absent)}
    with np.errstate(all="ignore"):
        values = {role: family._at(role, eta) for role in ("mean", "variance") if role in present}
        return values | ({"loglik": family.terms(eta, y).value} if "loglik" in present else {})


def lacks_functions(family: Any) -> bool:
    return family.is_custom and any(isinstance(program, Absent) for program in family.programs.values())


def _stage(functions: Fields, starts: dict[str, float], dtype: np.dtype) -> CustomFamily:
    given = {role: function for role, function in functions.items() if not isinstance(function, Absent)}
    with allowing(dtype), wrong_arguments("the family"):
        programs = stage_family(Family(**{"loglik": _no_loglik, **given}, extra=starts), dtype)[0].programs
    for role in functions.keys() - given.keys():
        programs[role] = functions[role]
    if "loglik" not in given:
        programs.pop("rough loglik", None)
    return CustomFamily(programs, starts)


def _no_loglik(eta: Array, y: Array, **extra: Array) -> Array:
    return eta


def _write_custom(family: CustomFamily) -> Fields:
    starts, programs = dict(zip(family.extra, family.starts, strict=True)), family.programs
    # A family with no program of its own for single precision was traced in that.
    is_wide = "rough loglik" in programs
    dtype = vars(family).get("dtype") or np.dtype(np.float64 if is_wide else np.float32)

    def trace(role: str, function: Any) -> Staged:
        return _stage({role: function}, starts, dtype).programs[role]

    functions = {role: traced_alike(role, programs[role], partial(trace, role)) for role in ROLES if role in programs}
    return dict.fromkeys(ROLES) | functions | {"extra": starts, "dtype": dtype}


def _read_custom(extra: dict[str, float], dtype: np.dtype, **functions: Any) -> CustomFamily:
    family = _stage({role: functions[role] for role in ROLES}, extra, dtype)
    vars(family)["dtype"] = dtype
    return family


def _write_family(family: Family) -> Fields:
    fields = fields_of(_FAMILY, family)
    functions = {role: Supplied(role, fields[role]) for role in ROLES if fields[role] is not None}
    return fields | functions | {"extra": dict(fields["extra"])}


KINDS = (
    Kind(
        "builtin_family",
        GLMFamily,
        lambda family: {"name": family.name, "link": family.link.name, "estimates_theta": bool(family.extra)},
        lambda name, link, estimates_theta: get_family(name, link, estimates_theta),
    ),
    Kind("fitted_family", CustomFamily, _write_custom, _read_custom, is_shared=True),
    Kind("family", Family, _write_family, Family, is_result=True),
)
