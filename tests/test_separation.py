import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from support import close, limit_by_program, quietly, same_fit, separated_rows, with_ones

import jaxstat as js


def random_designs(family, count, seed, n=14, q=3):
    """Small designs of dummies, counts and continuous columns, with effects from none to overwhelming."""
    rng = np.random.default_rng(seed)
    kinds = [rng.random((count, n, q)) < 0.3, rng.integers(-2, 3, (count, n, q)), rng.normal(size=(count, n, q))]
    X = np.choose(rng.integers(0, 3, (count, 1, q)), kinds)
    eta = (X @ rng.normal(size=(count, q, 1)))[..., 0] * rng.choice([0.3, 1, 3], (count, 1)) + rng.normal(
        -0.5, 1, (count, 1)
    )
    trials = rng.choice([1, 1, 3], (count, 1)) * np.ones(n)
    if family == "poisson":
        Y = rng.poisson(np.exp(np.minimum(eta - 0.5, 5)))
        return X, Y, {}, -1.0 * (Y == 0)
    Y = rng.binomial(trials.astype(int), 1 / (1 + np.exp(-eta)))
    return X, Y, dict(trials=trials), 1.0 * (trials == Y) - (Y == 0)


@pytest.mark.parametrize(
    ("family", "link", "count"),
    [("binomial", "logit", 1500), ("poisson", "log", 1500), ("binomial", "probit", 400), ("binomial", "cloglog", 400)],
)
def test_separation_agrees_with_a_linear_program(family, link, count):
    X, Y, options, signs = random_designs(family, count, seed=11)
    with quietly():
        fit = js.glm(X, Y, family=family, link=link, **options)
    expected = np.array([separated_rows(with_ones(x), s) for x, s in zip(X, signs, strict=True)])
    assert 0.1 < expected.any(1).mean() < 0.9 and fit.status.max() == js.Status.SEPARATED
    np.testing.assert_array_equal(fit.status == js.Status.SEPARATED, expected.any(1))
    np.testing.assert_array_equal(np.isinf(fit.predict(scale="link")), expected)

    new = np.random.default_rng(0).integers(-2, 3, (3, 3))
    predicted = fit.predict(new, scale="link")
    for i in np.flatnonzero(expected.any(1) & (fit.rank == 4))[:50]:
        limits = np.array(
            [limit_by_program(with_ones(X[i]), signs[i], row) for row in np.r_[np.eye(4), with_ones(new)]]
        )
        ours = np.r_[fit.coef[i], predicted[i]]
        np.testing.assert_array_equal(np.where(np.isfinite(ours), 0, ours), limits)
        np.testing.assert_array_equal(np.isnan(fit.se[i]), limits[:4] != 0)


def test_the_status_is_the_same_alone_in_a_batch_and_inside_jit():
    X, Y, options, _ = random_designs("binomial", 120, seed=5)
    traced = jax.jit(jax.vmap(lambda X, y, trials: js.glm(X, y, family="binomial", trials=trials)))(
        X, Y, options["trials"]
    )
    with quietly():
        batch = js.glm(X, Y, family="binomial", **options)
        for i in range(0, 120, 3):
            same_fit(js.glm(X[i], Y[i], family="binomial", trials=options["trials"][i]), batch[i])
    same_fit(traced, batch, ("status", "se", "deviance", "fitted", "estimated"))


def test_many_hard_members_at_once():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(1500) < 100, rng.normal(size=(1500, 2))]
    Y = rng.poisson(2.0, (90, 1500))
    Y[::2, :100] = 0
    with quietly():
        fit = js.glm(X, Y, family="poisson")
    assert (fit.coef[::2, 1] == -np.inf).all() and (fit.status[1::2] == 0).all() and (fit.n_missing == 0).all()
    rest = js.glm(X[100:, 1:], Y[88, 100:], family="poisson")
    close(np.c_[fit.coef[88], fit.se[88]][[0, 2, 3]], np.c_[rest.coef, rest.se])


def test_the_rest_of_a_separated_fit_is_its_limit():
    rng = np.random.default_rng(1)
    d = pd.DataFrame(dict(g=np.repeat(list("abcd"), 20), x=rng.normal(size=80), y=rng.poisson(3.0, 80)))
    d.loc[d.g.isin(["b", "d"]), "y"] = 0
    with pytest.warns(js.FitWarning, match=r"'g\[T.b\]', 'g\[T.d\]'"):
        fit = js.glm("y ~ g + x", d, family="poisson")
    rest = js.glm("y ~ g + x", d[d.g.isin(["a", "c"])], family="poisson")
    assert fit.coef[[1, 3]].tolist() == [-np.inf, -np.inf] and fit.df_resid == 75
    close(fit.table().loc[rest.names], rest.table())
    close([fit.deviance, fit.loglik], [rest.deviance, rest.loglik])
    close(fit.predict(dict(g=["b", "c"], x=[1, 1])), [0, *rest.predict(dict(g=["c"], x=[1]))])
    assert "SEPARATED" in str(fit) and (fit.residuals("pearson")[20:40] == 0).all()


@pytest.mark.parametrize(("scale", "origin"), [(1e-15, 0), (1e15, 0), (1, 1.7e9)])
def test_separation_by_a_combination_in_any_units(scale, origin):
    a, b = np.array([1, 2, 3, 1, 2, 3, 2, 3, 1, 2.0]), np.array([1, 2, 3, 1, 2, 3, 1, 1, 3, 3.0])
    y = np.array([0, 1, 0, 1, 0, 1, 1, 1, 0, 0])
    with quietly():
        fit = js.glm(np.c_[a * scale + origin, b], y, family="binomial")
    assert fit.coef[1:].tolist() == [np.inf, -np.inf]
    close(fit.fitted, [0.5] * 6 + [1, 1, 0, 0], 1e-6)


def test_large_effects_and_rare_events_raise_no_alarm():
    x = np.r_[np.linspace(-60, -1, 200), 0.01, -0.01, np.linspace(1, 60, 200)]
    y = np.r_[np.zeros(201), np.ones(201)]
    fit = js.glm(x, y, family="binomial")
    close(with_ones(x).T @ (y - fit.fitted), 0, atol=1e-9)
    assert fit.coef[1] > 5
    rare = js.glm("y ~ g", dict(g=["a", "b"], y=[1, 2], m=[10**12, 10**10]), family="binomial", trials="m")
    close(rare.fitted, [1e-12, 2e-10], atol=0)
    close(rare.se, [1, np.sqrt(1.5)], 1e-6)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_firth_maximises_the_penalised_likelihood(family):
    X, Y, options, _ = random_designs(family, 60, seed=2)
    with quietly():
        fit = js.glm(X, Y, family=family, firth=True, **options)
    assert fit.status.max() <= js.Status.RANK_DEFICIENT
    for i in np.flatnonzero(fit.status == 0)[:15]:
        Z, size = with_ones(X[i]), options["trials"][i] if options else 1

        def parts(coef, Z=Z, size=size, y=Y[i]):
            eta = Z @ coef
            cumulant = size * np.logaddexp(0, eta) if options else np.exp(eta)
            variance = size / (2 + 2 * np.cosh(eta)) if options else np.exp(eta)
            return (y * eta - cumulant).sum(), Z.T * variance @ Z

        def loss(coef, parts=parts):
            return -parts(coef)[0] - np.linalg.slogdet(parts(coef)[1])[1] / 2

        close(optimize.minimize(loss, fit.coef[i] + 0.01, method="BFGS", tol=1e-9).x, fit.coef[i], 1e-4, 1e-4)
        close(fit.cov[i], np.linalg.inv(parts(fit.coef[i])[1]), 1e-6)


@pytest.mark.parametrize(("n", "p"), [(45, 30), (900, 40)])
def test_firths_fit_of_a_wide_design_solves_the_modified_score_equations(n, p):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, p)), rng.integers(0, 2, n)
    fit = js.glm(pd.DataFrame(X), y, family="binomial", firth=True)
    weighted = with_ones(X) * np.sqrt(fit.fitted * (1 - fit.fitted))[:, None]
    leverage = (np.linalg.qr(weighted)[0] ** 2).sum(1)
    close(with_ones(X).T @ (y - fit.fitted + leverage * (0.5 - fit.fitted)), 0, atol=1e-6)
