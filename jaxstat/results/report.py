"""A fit's coefficient table, printed and as a frame, and the warning that goes with its status."""

from typing import TYPE_CHECKING

import numpy as np

from jaxstat.errors import Status
from jaxstat.results.tables import MAX_PRINTED_MEMBERS, Summary, count, number, status_counts

if TYPE_CHECKING:
    import pandas as pd

    from jaxstat.results.fit import Fit


def _columns(fit: "Fit", level: float) -> dict[str, np.ndarray]:
    limits = fit.confint(level)
    values = (fit.coef, fit.se, fit.stat, fit.pvalue, limits[..., 0], limits[..., 1])
    return dict(zip(("coef", "se", "stat", "pvalue", "lower", "upper"), map(np.ravel, values), strict=True))


def _member_labels(fit: "Fit") -> list:
    shape = fit._solution.status.shape
    return list(fit.groups or fit._static.labels.members or (range(shape[0]) if len(shape) == 1 else np.ndindex(shape)))


def frame_of(fit: "Fit", level: float) -> "pd.DataFrame":
    import pandas as pd

    if fit.coef.ndim == 1:
        return pd.DataFrame(_columns(fit, level), pd.Index(fit.names, name="term"))
    members = pd.Index(_member_labels(fit), tupleize_cols=False)
    index = pd.MultiIndex.from_product([members, fit.names], names=["member", "term"])
    return pd.DataFrame({**_columns(fit, level), "status": np.repeat(fit.status, len(fit.names))}, index)


def describe(fit: "Fit") -> Summary:
    labels, settings = fit._static.labels, fit._static.settings
    single = fit.coef.ndim == 1
    members = [] if single else _member_labels(fit)
    shown = len(fit.names) * (1 if single else min(len(members), MAX_PRINTED_MEMBERS))
    head = fit if single else fit[:MAX_PRINTED_MEMBERS]
    cells = [
        [number(value, {"stat": 4, "pvalue": 3}.get(name, 5)) for value in values[:shown]]
        for name, values in _columns(head, 0.95).items()
    ]
    header = ["", "coef", "se", "t" if settings.family.has_dispersion else "z", "p-value", "2.5%", "97.5%"]
    title = f"{fit._title()}: {labels.formula or labels.response}"

    notes = [
        f"The event is {name} = {event!r}" for name, event in labels.events if not single or name == labels.response
    ]
    notes += [
        f"{name} is in days (dates count from 1970-01-01)" for name in (labels.coding.in_days if labels.coding else ())
    ]
    if single:
        rows = list(zip(fit.names, *cells, strict=True))
        return Summary(title, header, rows, _single_notes(fit) + notes)

    p = len(fit.names)
    first = [str(members[i // p]) if i % p == 0 else "" for i in range(shown)]
    status = [Status(np.ravel(fit.status)[i // p]).name if i % p == 0 else "" for i in range(shown)]
    rows = list(zip(first, (fit.names * len(members))[:shown], *cells, status, strict=True))
    least, most = (count(extreme(fit.nobs)) for extreme in (np.min, np.max))
    batch = [f"{len(members):,} members: {status_counts(fit.status)}"]
    batch.append(
        f"{least if least == most else f'{least} to {most}'} observations each" + _dropped(fit.n_missing.sum())
    )
    if fit._codes is not None and (fit._codes < 0).any():
        batch.append(f"{(fit._codes < 0).sum():,} rows dropped for a missing group")
    if len(members) > MAX_PRINTED_MEMBERS:
        batch.append(f"The first {MAX_PRINTED_MEMBERS} members are shown; table() has them all")
    return Summary(title, ["member", *header, "status"], rows, batch + notes[:MAX_PRINTED_MEMBERS], 2)


def _dropped(rows: int) -> str:
    return f"; {rows:,} {'row' if rows == 1 else 'rows'} dropped for missing values" if rows else ""


def _single_notes(fit: "Fit") -> list[str]:
    notes = [
        f"{count(fit.nobs)} observations, {count(fit.df_resid)} residual degrees of freedom{_dropped(fit.n_missing)}"
    ]
    notes += fit._statistics()
    if not fit._static.settings.family.is_quasi:
        notes.append(f"Log-likelihood {number(fit.loglik, 6)}; AIC {number(fit.aic, 6)}; BIC {number(fit.bic, 6)}")
    if fit.status != Status.OK:
        notes.append(f"Status {fit.status.name}: {explain_status(fit)}")
    return notes


def explain_status(fit: "Fit") -> str:
    """What is wrong with a single fit, naming the columns."""
    gaps, status = fit._solution.gaps, fit.status
    if status == Status.INVALID:
        return "the data have no usable rows, or a value that the model does not allow"
    if status == Status.NOT_CONVERGED:
        return f"no maximum was reached in {fit.n_iter} steps"
    assert gaps is not None

    def named(mask: np.ndarray) -> str:
        names = [f"'{name}'" for name, chosen in zip(fit.names, mask, strict=True) if chosen]
        return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")

    parts = []
    if status == Status.SEPARATED:
        advice = "; firth=True gives finite estimates" if fit._static.settings.family.allows_firth else ""
        parts.append(f"the data are separated, so there is no finite estimate for {named(gaps.limits != 0)}{advice}")
    if status == Status.BOUNDARY:
        parts.append(
            f"the maximum puts a mean on the edge of its range, so {named(fit.estimated)} have no standard errors"
        )
    if gaps.aliased.any():
        parts.append(f"aliased with earlier columns, and not estimated: {named(gaps.aliased > 0)}")
    return "; ".join(parts)
