import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import close, quietly, with_ones

import jaxstat as js


def check_loss(residual, tau, weights=1):
    return np.sum(weights * residual * (tau - (residual < 0)))


def by_program(X, y, tau, weights):
    Z = with_ones(X)
    dual = optimize.linprog(-y, A_eq=Z.T, b_eq=(1 - tau) * Z.T @ weights, bounds=np.c_[0 * weights, weights])
    return check_loss(y + Z @ dual.eqlin.marginals, tau, weights)


def problem(seed, n=None):
    """With ties in the design and in the response, and often an exact fit to most rows."""
    rng, kind = np.random.default_rng(seed), seed % 7
    n, p = n or rng.choice([3, 8, 30, 200]), rng.integers(7)
    X = 1.0 * rng.integers(3, size=(n, p)) if kind < 3 else rng.standard_t(2, (n, p))
    noise = (rng.integers(3, size=n), (rng.random(n) < 0.1) * rng.normal(size=n), rng.standard_cauchy(n))[kind % 3]
    weights = np.ones(n) if seed % 3 else np.exp(2 * rng.normal(size=n)) * np.r_[1, rng.random(n - 1) < 0.9]
    return X, X @ rng.integers(-2, 3, p) + noise, rng.choice([0.5, 0.5, 0.25, 0.9, 0.01]), weights


@pytest.mark.parametrize(("n", "count"), [(None, 200), (10_500, 7)])
def test_the_objective_is_the_linear_programs_in_any_units(n, count):
    for seed in range(count):
        X, y, tau, weights = problem(seed, n)
        unit, units = 10.0 ** (seed % 19 - 9), 10.0 ** (np.arange(X.shape[1]) * 5 % 13 - 6)
        with quietly():
            fit = js.quantreg(X * units, y * unit, quantile=tau, weights=weights)
        close(fit.objective / unit, by_program(X, y, tau, weights), 1e-9, 1e-9)


@pytest.mark.parametrize("n", [20, 12_000])
def test_a_gross_outlier_changes_nothing(n):
    x = np.arange(n) / n
    fits = [js.quantreg(x, np.where(np.arange(n) == 3, far, 2 * x + np.sin(50 * x))) for far in (1e4, 1e12, 1e37)]
    for fit in fits[1:]:
        close([fit.coef, fit.se], [fits[0].coef, fits[0].se], 1e-8)


@pytest.mark.parametrize(("seed", "n", "reps"), [(5, 400, 400), (0, 300, 500), (3, 40, 30), (4, 100, 30)])
def test_a_replicate_is_the_fit_with_its_counts(seed, n, reps):
    X, y, tau, weights = problem(seed, n)
    with quietly():
        boot = js.bootstrap(js.quantreg(X, y, quantile=tau, weights=weights), reps, seed=0)
    assert not boot.status.any()
    for i in range(0, reps, reps // 15):
        total = weights * boot.freq(i)
        close(check_loss(y - with_ones(X) @ boot.draws[i], tau, total), by_program(X, y, tau, total), 1e-9, 1e-9)


def test_batches_groups_and_jit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(61, 2))
    Y, levels = X[:, 0] + rng.normal(size=(3, 61)), np.array([0.2, 0.5, 0.7])
    Y[1, :4] = np.nan
    singles = [js.quantreg(X, y, quantile=tau) for y, tau in zip(Y, levels, strict=True)]
    traced = jax.jit(jax.vmap(lambda y, tau: js.quantreg(X, y, quantile=tau)))(Y, levels)
    for batch in (js.quantreg(X, Y, quantile=levels), traced):
        for name in ("coef", "se", "objective", "scale", "aic", "nobs"):
            close(getattr(batch, name), [getattr(single, name) for single in singles])
    close(jax.jit(lambda y: js.quantreg(X, y).confint())(Y[1]), singles[1].confint())
    close(js.quantreg(X, Y[0], by=np.arange(61) < 30)[1].se, js.quantreg(X[:30], Y[0, :30]).se)
    freq = 1 + np.arange(61) % 3
    short, long = js.quantreg(X, Y[0], freq=freq), js.quantreg(X.repeat(freq, 0), Y[0].repeat(freq))
    close([*short.se, short.loglik, short.scale], [*long.se, long.loglik, np.abs(long.residuals()).mean()])
    assert np.isnan(jax.grad(lambda y: js.quantreg(X, y).coef[1])(Y[0])).any()


@pytest.mark.parametrize(("tau", "spread"), [(0.5, 0), (0.5, 2), (0.8, 2)])
def test_limits_cover_even_where_the_spread_varies(tau, spread):
    reps, rng = 1500, np.random.default_rng(0)
    x = rng.uniform(size=800)
    Y = x + (1 + spread * x) * (rng.logistic(size=(reps, 800)) - np.log(tau / (1 - tau)))
    low, high = js.quantreg(x, Y, quantile=tau).confint(0.9)[:, 1].T
    close(((low < 1) & (high > 1)).mean(), 0.9, atol=3 * np.sqrt(0.09 / reps))


def test_what_follows_a_quantile_fit():
    d = js.datasets.investment()
    small, big = js.quantreg("invest ~ value", d), js.quantreg("invest ~ value + capital", d)
    close(js.compare(small, big).pvalue, big.pvalue[2])
    close(js.anova(big).pvalue, big.pvalue[1:])
    close(js.screen(small, d.capital).se, big.se[2:])
    late = (d.year > 1945).to_numpy()
    residual = d.invest[late] - js.quantreg("invest ~ value", d[~late]).predict(d[late])
    close(js.cross_validate(small, late).row_loss[late], np.abs(residual) / 2)
    assert js.quantreg("invest ~ value", d, cluster="firm").se[1] > small.se[1]
    with pytest.warns(js.FitWarning, match="'twin'"):
        close(js.quantreg("invest ~ value + twin", d.assign(twin=d.value)).se[:2], small.se)
    for refused in (
        lambda: js.quantreg(d.value, d.invest, quantile=1),
        small.influence,
        lambda: js.bootstrap(small, kind="wild"),
    ):
        with pytest.raises(js.DataError):
            refused()
    assert isinstance(small.table(), pd.DataFrame) and "Quantile regression (0.5)" in str(small)


def test_errors_with_weights_large_means_and_ties():
    rng = np.random.default_rng(0)
    x, Y = rng.normal(size=1000), rng.normal(size=(1000, 1000))
    rejected = js.quantreg(x, Y, weights=np.where(np.arange(1000) % 5, 1, 10)).pvalue[:, 1] < 0.05
    close(rejected.mean(), 0.05, atol=0.021)
    close(js.quantreg(x, Y[0] / 50 + 1.7e9).se[1], js.quantreg(x, Y[0] / 50).se[1], 1e-3)
    assert js.quantreg(x, np.where(np.arange(1000) % 5, 0, np.exp(Y[0]))).pvalue[1] > 0.99
