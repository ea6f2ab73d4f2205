"""Naming the cause when the engine finds a fit's data invalid."""

import numpy as np

from jaxstat.data.inputs import Labels
from jaxstat.engine.problem import Problem, design_row_sizes
from jaxstat.errors import DataError
from jaxstat.families import RowFamily


@np.errstate(all="ignore")
def raise_first_fault(problem: Problem, labels: Labels, family: RowFamily) -> None:
    """Raise for a bad value, or for want of rows, among the unbatched fields that `problem` has."""
    columns = dict(labels.options)
    vectors = problem.for_engine().vectors
    titles = {name: f"{name} '{columns[name]}'" if name in columns else name for name in vectors}
    titles["y"] = f"the response '{labels.response}'"
    sizes = dict(vectors)
    if problem.X is not None:
        sizes["X"] = design_row_sizes(problem.X if problem.X.dtype.kind == "f" else problem.X[:, :0] * 1.0)
    if not sizes:
        return
    present = ~np.any([np.isnan(values) for values in sizes.values()], axis=0)
    factors = [name for name in ("weights", "freq", "trials") if name in vectors]
    counted = np.all([present, *(vectors[name] != 0 for name in factors)], axis=0)

    def refuse(name: str, bad: np.ndarray, requirement: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise DataError(f"{titles[name]} must be {requirement}, but is {vectors[name][row]:g} in row {row}")

    for name, values in vectors.items():
        refuse(name, counted & np.isinf(values), "finite, not infinite")
    for name in factors:
        refuse(name, counted & (vectors[name] < 0), "zero or more, not negative")
    for row in np.flatnonzero(counted & np.isinf(sizes.get("X", 0)))[:1]:
        name = labels.names[labels.intercept + np.abs(problem.X[row]).argmax()]
        raise DataError(f"column '{name}' is infinite in row {row}")
    if problem.y is not None:
        trials = vectors.get("trials", 1)
        outside = np.where(trials == 0, present & (problem.y != 0), counted & ~family.admits(problem.y / trials))
        refuse("y", outside, f"{family.requirement} for the {family.name} family")
    if not counted.any():
        empty = [titles[name] for name, values in vectors.items() if np.isnan(values).all()]
        if problem.X is not None:
            empty += [f"'{labels.names[labels.intercept + j]}'" for j in np.flatnonzero(np.isnan(problem.X).all(0))]
        zero = [titles[name] for name in factors if present.any()]
        cause = f"{' or '.join(zero)} is zero in every complete row" if zero else "every row has a missing value"
        raise DataError(f"there are no rows to fit: {f'{empty[0]} is missing in every row' if empty else cause}")
