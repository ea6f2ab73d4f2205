"""`compare`."""

from typing import Any

import numpy as np

from jaxstat.backend import Array, namespace
from jaxstat.comparison.nesting import check_comparable, check_nested, check_same_rows, check_same_sample
from jaxstat.comparison.wald import Spans
from jaxstat.data.kept import hashing_once
from jaxstat.engine.blocks import host_arithmetic, run_blocks
from jaxstat.engine.predictor import centred_rows
from jaxstat.engine.withhold import withhold
from jaxstat.errors import DataError, Status
from jaxstat.inference.distributions import f_tail
from jaxstat.inference.estimate import Test
from jaxstat.inference.manova import MultivariateTest, multivariate_tests
from jaxstat.results.base import TRACED, Result
from jaxstat.results.fit import Fit
from jaxstat.results.general import MLEFit
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.tables import Summary, count, member_index, number

CRITERIA = ("wilks", "pillai", "hotelling", "roy", "bartlett")


@hashing_once
def compare(small: Any, big: Any) -> Any:
    """Test a model against a larger one that was fitted to the same rows. Both may be batches.

    It is an F test where a dispersion is estimated, and else the likelihood ratio; but if `big` has a sandwich
    covariance, a Wald test on that. Fits of `mlm` give a `Manova`.
    """
    kind = next((kind for kind in (Fit, MLEFit, MultivariateFit) if isinstance(big, kind)), None)
    if kind is None or not isinstance(small, kind):
        raise DataError(f"compare takes two fits of one kind; got {type(small).__name__} and {type(big).__name__}")
    places, form = (small._place, big._place), (small if small._place > big._place else big)._form
    if TRACED not in places:
        small, big = small._on_host, big._on_host
    small, big = small._unrounded(), big._unrounded()
    if np.shape(small.status) != np.shape(big.status):
        raise DataError(f"the batches differ in shape: {np.shape(small.status)} and {np.shape(big.status)}")
    method = {Fit: _regressions, MLEFit: _likelihoods, MultivariateFit: _several_responses}[kind]
    with host_arithmetic():
        result = method(small, big, TRACED not in places)  # type: ignore[operator]
    return form.deliver(result)


def nested_test(big: Any, stat: Array, df: Array) -> Test:
    """From F or chi-squared statistics, as the larger fit calls for."""
    xp, missing = namespace(stat, df), namespace(stat).isnan(stat) | (df < 1)
    has_dispersion = isinstance(big, Fit) and big._static.settings.family.has_dispersion
    if has_dispersion:
        missing = missing | big._is_exact
    stat, terms = xp.maximum(xp.where(missing, 1, stat), 0), xp.maximum(df, 1)
    if big.n_clusters is not None:
        pvalue, df = f_tail(stat, terms, big._estimate.df), (df, big.n_clusters - 1)
    elif has_dispersion:
        pvalue, df = f_tail(stat, terms, big._scale[1]), (df, big.df_resid)
    else:
        pvalue = f_tail(stat / terms, terms, np.inf)
    return Test(withhold(stat, missing)[()], df, withhold(pvalue, missing)[()])


def scaled_gain(big: Fit, gain: Array, df: Array) -> Array:
    """The statistic from a fall in deviance."""
    if not big._static.settings.family.has_dispersion:
        return gain
    return gain / namespace(gain, df).maximum(df, 1) / big._scale[0]


def loss_of(fit: Any) -> Array:
    family = fit._static.settings.family
    return -2 * fit.loglik if family.is_custom or family.extra else withhold(fit._deviance, fit._failed)


def _added(small: Any, big: Any, check: bool) -> Array:
    df = big.rank + big._other_parameters - small.rank - small._other_parameters
    if check and np.all(df < 1):
        cause = (
            "have the same number of parameters"
            if np.all(df == 0)
            else "are in the wrong order: the smaller comes first"
        )
        raise DataError(f"the models {cause}, so the first is not nested in the second")
    return df


def _regressions(small: Fit, big: Fit, check: bool) -> Test:
    check_comparable(small, big)
    if check:
        check_same_rows(small, big)
        check_nested(small, big)
    df = _added(small, big, check)
    if big._static.sandwich is not None:
        if not check or big._other_parameters != small._other_parameters:
            raise DataError("with a sandwich covariance, compare tests coefficients outside jit; use fit.test")
        return nested_test(big, _wald(small, big), df)
    if small._static.sandwich is not None:
        raise DataError("the smaller model has a sandwich covariance and the larger has none; give both the same")
    family = big._static.settings.family
    if family.is_custom or family.extra:
        return nested_test(big, _not_worse(2 * (big.loglik - small.loglik), big, check), df)
    gain = loss_of(small) - loss_of(big)
    return nested_test(big, scaled_gain(big, gain, df), df)


def _wald(small: Fit, big: Fit) -> Array:
    if big._solution.status.ndim:
        return np.array(run_blocks(lambda i: _wald(small[i], big[i]), range(len(big)), "testing", parallel=False))
    columns = centred_rows(small._data.X, small._solution.shift, small._static.settings.intercept)
    spans = Spans(big, columns, small._data.offset)
    return np.array(spans.test(np.ones(columns.shape[1], bool), None, big.rank - small.rank))


def _likelihoods(small: MLEFit, big: MLEFit, check: bool) -> Test:
    if check:
        check_same_sample(small, big)
    df = _added(small, big, check)
    if big._static.sandwich or small._static.sandwich:
        lacking = [name not in small.names for name in big.names]
        hint = " on the parameters that the smaller model lacks" * any(lacking)
        raise DataError(f"a sandwich covariance rules out the likelihood ratio; use the larger fit's test{hint}")
    gain = 2 * (big.loglik - small.loglik)
    return nested_test(big, _not_worse(gain, big, check), df)


def _not_worse(gain: Array, big: Any, check: bool) -> Array:
    worse = gain < -(float(np.finfo(gain.dtype).eps) ** 0.6) * (1 + abs(big.loglik))
    if check and np.all(worse):
        raise DataError("the second model fits worse than the first, so the first is not nested in it")
    return withhold(gain, worse)


def _several_responses(small: MultivariateFit, big: MultivariateFit, check: bool) -> "Manova":
    check_comparable(small._design, big._design)
    if check:
        check_same_rows(small._design, big._design, (small._arrays[1].y, big._arrays[1].y))
        check_nested(small._design, big._design)
    error, terms = big._arrays[1].error, _added(small._design, big._design, check)
    failed = namespace(error).maximum(small.status, big.status) >= Status.NOT_CONVERGED
    tests = multivariate_tests(error, small._arrays[1].error - error, terms, big._design._scale[1], failed)
    return Manova(None, tests)


class Manova(Result):
    """Four criteria, each with `value` and an F approximation's `stat`, `df` and `pvalue`; and Bartlett's test."""

    @property
    def wilks(self) -> MultivariateTest:
        """Wilks' lambda."""
        return self._arrays[0]

    @property
    def pillai(self) -> MultivariateTest:
        """Pillai's trace."""
        return self._arrays[1]

    @property
    def hotelling(self) -> MultivariateTest:
        """The Hotelling-Lawley trace."""
        return self._arrays[2]

    @property
    def roy(self) -> MultivariateTest:
        """Its value is the largest eigenvalue, and its p-value a lower bound."""
        return self._arrays[3]

    @property
    def bartlett(self) -> Test:
        """The chi-squared approximation to Wilks' lambda."""
        return self._arrays[4]

    def table(self) -> Any:
        """By `test`; for a batch, by `(member, test)`."""
        import pandas as pd

        *criteria, last = self._on_host._arrays
        blank = np.nan * last.stat
        cells = [(test.value, test.stat, *test.df, test.pvalue) for test in criteria]
        values = np.moveaxis(np.array([*cells, (blank, last.stat, last.df, blank, last.pvalue)]), (0, 1), (-2, -1))
        index = member_index(np.shape(blank), pd.Index(CRITERIA, name="test"))
        return pd.DataFrame(values.reshape(-1, 5), index, ["value", "stat", "df1", "df2", "pvalue"])

    def _describe(self) -> Summary:
        titles, rows = ("Wilks", "Pillai", "Hotelling-Lawley", "Roy", "Bartlett"), []
        for title, (value, stat, df1, df2, pvalue) in zip(titles, self.table().to_numpy()[:5], strict=True):
            df = count(df1) if title == "Bartlett" else f"{count(df1)}, {count(df2)}"
            shown = "" if title == "Bartlett" else number(value)
            rows.append((title, shown, number(stat), df, ">= " * (title == "Roy") + number(pvalue, 3)))
        root = np.ravel(self.roy.value)[0]
        notes = [
            "The statistics are F, but for Bartlett's chi-squared",
            f"Roy's value is the largest root; root / (1 + root) is {number(root / (1 + root))}",
            "Roy's p-value is a lower bound",
            *["The first member is shown; table() has them all"] * bool(np.ndim(self.roy.value)),
        ]
        return Summary("Multivariate tests", ["", "value", "statistic", "df", "p-value"], rows, notes)
