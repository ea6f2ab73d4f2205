from fractions import Fraction

import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize
from support import LINKS, TEXTBOOK_LOGLIK, close, quietly, same_fit, sample, with_ones

import jaxstat as js

ROUTES = {
    "arrays": js.glm,
    "frame": lambda X, y, **options: js.glm(pd.DataFrame(X), y, **options),
    "responses": lambda X, y, **options: js.glm(X, np.stack([y, y]), **options)[1],
    "data sets": lambda X, y, **options: js.glm(np.stack([X, X]), y, **options)[1],
    "jit": lambda X, y, **options: jax.jit(lambda X: js.glm(X, y, **options))(X),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_units_origin_and_order_change_only_what_they_must(family, route):
    X, y = sample(family, "log")
    X = np.round(X * 64) / 64
    base = js.glm(X, y, family=family)
    order = np.random.default_rng(0).permutation(len(y))
    for scale, origin in (([1e-15, 1e15], 0), ([1, 1e-150], [1.7e9, 0])):
        fit = ROUTES[route]((X * scale + origin)[order], y[order], family=family)
        close(np.c_[fit.coef, fit.se][1:] * np.c_[scale], np.c_[base.coef, base.se][1:], 1e-8)
        close([fit.deviance, *fit.fitted], [base.deviance, *base.fitted[order]], 1e-8)


@pytest.mark.parametrize("factor", [1e-15, 1e15])
@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("gaussian", "identity"),
        ("gaussian", "log"),
        ("gamma", "inverse"),
        ("gamma", "identity"),
        ("gamma", "log"),
        ("quasipoisson", "log"),
        ("quasipoisson", "sqrt"),
    ],
)
def test_the_units_of_the_response_and_of_weights(family, link, factor):
    X, y = sample(family, link)
    base = ROUTES["frame"](X, y, family=family, link=link)
    for options, scale in ((dict(), factor), (dict(weights=factor), 1)):
        fit = ROUTES["frame"](X, y * scale, family=family, link=link, **options)
        close([*fit.stat[1:], *fit.fitted / scale], [*base.stat[1:], *base.fitted], 1e-6)


def test_the_origin_of_the_response_and_the_spelling_of_the_intercept():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(dict(g=list("abc") * 10, x=rng.normal(size=30), y=rng.integers(0, 9, 30), one=7.0))
    base = js.lm("y ~ g + x", d)
    for formula in ("I(y + 1.7e9) ~ g + x", "y ~ 0 + g + x", "y ~ 0 + x + one + C(g, spans_intercept=False)"):
        with quietly():
            fit = js.lm(formula, d)
        close(
            [fit.r2, fit.adj_r2, fit.f_test.stat, *fit.f_test.df], [base.r2, base.adj_r2, base.f_test.stat, 3, 26], 1e-9
        )
    close(js.glm("y ~ 0 + g", d, family="poisson").null_deviance, js.glm("y ~ g", d, family="poisson").null_deviance)


@pytest.mark.parametrize("route", ROUTES)
def test_aliased_columns(route):
    X, y = sample("poisson", "log")
    dummy = X[:, 0] > 0
    kept = np.c_[X[:, 0], dummy, X[:, 1]]
    full = np.c_[np.full(len(y), 0.1), X[:, 0], dummy, ~dummy, 0 * y, X[:, 1], 0.3 * X[:, 0] - X[:, 1] + 1.7e9]
    with quietly():
        fit = ROUTES[route](full, y, family="poisson")
    base = js.glm(kept, y, family="poisson")
    assert fit.status == js.Status.RANK_DEFICIENT and np.flatnonzero(fit.estimated).tolist() == [0, 2, 3, 6]
    close(fit.table().dropna(), base.table())
    same_fit(fit, base, ("aic", "df_resid", "fitted"))
    moved = full[:8] + np.r_[np.zeros((1, 7)), np.eye(7)]
    close(fit.predict(moved), [base.fitted[0]] + [np.nan] * 7)


def test_more_columns_than_rows_and_perfect_fits():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5, 9)), rng.normal(size=5)
    with pytest.warns(js.FitWarning, match="x4"):
        fit = js.lm(X, y)
    close(fit.coef[:5], np.linalg.solve(with_ones(X[:, :4]), y))
    assert fit.df_resid == 0 and np.isnan([*fit.coef[5:], *fit.se, *fit.pvalue, fit.sigma, fit.adj_r2]).all()
    line = js.lm("y ~ x", dict(x=np.arange(6), y=3 + 2 * np.arange(6)))
    close([*line.coef, line.r2, line.sigma], [3, 2, 1, 0])
    flat = js.lm("y ~ x", dict(x=np.arange(7), y=np.full(7, 0.1)))
    assert np.isnan([flat.r2, flat.f_test.stat]).all() and "NaN" in str(flat)
    curve = js.glm("y ~ x", dict(x=np.arange(6), y=2.0 ** np.arange(6)), family="gamma", link="log")
    close([*curve.coef, curve.deviance], [0, np.log(2), 0])


def test_an_empty_cell():
    d = pd.DataFrame(dict(a=list("pppqqq") * 2, b=list("uuvuuu") * 2, y=np.arange(12.0)))
    with pytest.warns(js.FitWarning, match=r"a\[T.q\]:b\[T.v\]"):
        fit = js.lm("y ~ a * b", d)
    close(fit.predict(dict(a=["p", "q", "q"], b=["v", "u", "v"])), [5, 7, np.nan])


def test_nearly_collinear_columns_are_kept_and_accurate():
    x = 20 + np.arange(30.0)
    X, y = np.vander(x, 8, increasing=True)[:, 1:], np.round(100 * np.sin(x))
    fit = js.lm(X, y)
    with mp.workdps(80):
        exact = mp.lu_solve(mp.matrix(with_ones(X).tolist()), mp.matrix(y.tolist()))
    close(fit.coef, [float(value) for value in exact], 1e-7, 0)


def test_weights_of_very_different_sizes():
    x, y, w = [0, 1, 2, 3], [1, 5, 2, 7], [10**16, 1, 1, 1]
    sums = [
        sum(Fraction(wi) * xi**i * yi**j for wi, xi, yi in zip(w, x, y, strict=True))
        for i, j in ((0, 0), (1, 0), (2, 0), (0, 1), (1, 1))
    ]
    total, sx, sxx, sy, sxy = sums
    fit = js.lm(np.array(x), np.array(y), weights=np.array(w))
    close(
        [fit.coef[1], fit.se[1] / fit.sigma],
        [float((total * sxy - sx * sy) / (total * sxx - sx**2)), float(total / (total * sxx - sx**2)) ** 0.5],
    )


def test_counts_of_very_different_sizes():
    y = np.array([1e12 + 1e6, 1e12 - 1e6, 1, 0, 2, 0])
    fit = js.glm("y ~ g", dict(g=list("aabbbb"), y=y), family="poisson")
    close([*fit.fitted[1:3], fit.se[1]], [1e12, 0.75, np.sqrt(1 / 3 + 1 / 2e12)])


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("size", [30, 700, -700])
def test_extreme_offsets(family, size):
    X, y = sample(family, "log")
    base, moved = (js.glm(X, y, family=family, offset=offset) for offset in (0, size))
    close(moved.coef + np.r_[size, 0, 0], base.coef)
    offset = size * np.linspace(-1, 1, len(y)) / (1 if family == "binomial" else 10)
    fit = js.glm(X, y, family=family, offset=offset)
    close(with_ones(X).T @ (y - fit.fitted), 0, atol=1e-7)


def test_a_row_of_weight_zero_may_hold_anything():
    X, y = sample("gamma", "identity")
    weights = np.r_[0, 0, 0, np.ones(len(y) - 3)]
    X[0], X[1, 0], y[2] = -1e300, np.inf, -4
    for route in ("arrays", "frame", "responses"):
        fit = ROUTES[route](X, y, family="gamma", link="identity", weights=weights)
        same_fit(fit, js.glm(X[3:], y[3:], family="gamma", link="identity"))


def awkward(family, link, seed):
    """Few rows, strong effects and much noise: the first step often leaves the domain."""
    rng = np.random.default_rng(seed)
    X = rng.exponential(size=(150, 18, 2))
    mean = np.exp(rng.normal(0, 0.8, (150, 1, 2)) * np.minimum(X, 2.5)).prod(-1)
    draw = {
        "poisson": lambda: rng.poisson(2 * mean),
        "binomial": lambda: rng.random(mean.shape) < mean / (1 + mean),
        "gamma": lambda: rng.gamma(1.5, mean),
        "gaussian": lambda: mean + rng.normal(0, 0.4, mean.shape),
    }
    return X, draw[family]().astype(float)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("poisson", "identity"),
        ("poisson", "sqrt"),
        ("binomial", "log"),
        ("binomial", "identity"),
        ("gamma", "identity"),
        ("gamma", "inverse"),
        ("gaussian", "log"),
    ],
)
def test_awkward_links_reach_a_constrained_maximum(family, link):
    X, Y = awkward(family, link, seed=0)
    with quietly():
        fit = js.glm(X, Y, family=family, link=link)
    assert fit.status.max() <= js.Status.BOUNDARY
    slope = jax.jit(jax.grad(lambda eta, y: TEXTBOOK_LOGLIK[family](y, LINKS[link][0](eta)).sum()))
    for i in np.flatnonzero(fit.status != js.Status.SEPARATED):
        Z, mean = with_ones(X[i]), fit.fitted[i]
        low, high = (mean < 1e-7) & (family != "gaussian") & (link != "log"), (mean > 1 - 1e-7) & (family == "binomial")
        assert (fit.status[i] == js.Status.BOUNDARY) == (low | high).any() == np.isnan(fit.se[i]).all()
        # The score must be balanced by forces that push inward from the edges.
        forces = np.c_[Z[low].T, -Z[high].T, np.zeros(3)]
        assert optimize.nnls(forces, -Z.T @ np.asarray(slope(Z @ fit.coef[i], Y[i])))[1] < 1e-5


def test_a_maximum_on_the_boundary():
    d = dict(x=np.arange(5), y=[0, 0, 1, 4, 9])
    with pytest.warns(js.FitWarning, match="edge"):
        fit = js.glm("y ~ x", d, family="poisson", link="identity")
    close(fit.coef, [0, 1.4], atol=1e-8)
    assert fit.status == js.Status.BOUNDARY and np.isnan(fit.confint()).all()


def test_a_start_is_found_with_no_intercept_and_an_offset():
    X, y, offset = np.array([1.0, -0.2, 3, 0.5, -1]), np.array([9, 1, 30, 2, 1]), np.array([-2, 1, 0, -1.2, 3])
    fit = js.glm(X, y, family="poisson", link="identity", intercept=False, offset=offset)
    close(fit.coef, optimize.brentq(lambda b: X @ (y / (X * b + offset) - 1), 2.4001, 2.9999))


@pytest.mark.filterwarnings("ignore")
def test_start_values_and_the_iteration_limit():
    X, y = sample("poisson", "log")
    peer = sm.Poisson(y, with_ones(X)).fit(disp=0)
    for start in ([30, 5, -5], [-40, 0, 0]):
        close(js.glm(X, y, family="poisson", start=start).coef, peer.params)
    assert js.glm(X, y, family="poisson", start=peer.params).n_iter == 1
    with pytest.raises(js.ConvergenceError, match="max_iter"):
        js.glm(X, y, family="poisson", max_iter=1)


x10, y10 = np.array([-2, -1, -0.5, 0, 0.5, 1, 2, -1.5, 1.5, 0.2]), np.array([0, 0, 1, 0, 1, 1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    ("link", "far"), [("logit", 16), ("logit", 24), ("logit", 200), ("probit", 7), ("probit", 12.5)]
)
def test_a_coefficient_that_rests_on_well_predicted_rows_alone(link, far):
    fit = ROUTES["frame"](
        np.c_[np.r_[x10, -far, far], np.r_[0 * x10, 1, 1]], np.r_[y10, 0, 1], family="binomial", link=link
    )
    # By symmetry, the two rows' predictors are opposite.
    rest = ROUTES["frame"](x10, y10, family="binomial", link=link)
    close(fit.coef, [*rest.coef, -rest.coef[0]], 1e-6)


@pytest.mark.parametrize("outlier", [1e7, 999_999_999, 1e12])
def test_an_outlier_on_its_own_side_changes_nothing(outlier):
    fit = ROUTES["frame"](np.r_[x10, outlier], np.r_[y10, 1], family="binomial")
    same_fit(fit, ROUTES["frame"](x10, y10, family="binomial"), ("coef", "se", "status"))


def test_offsets_that_disagree_wildly_with_the_counts():
    close(js.glm("c ~ 1", dict(c=[3, 5, 4]), family="poisson", offset=[0, 1000, 2000]).coef, np.log(12) - 2000)


def test_a_mean_near_the_edge_is_not_on_it_and_one_pinned_there_is_harmless():
    group = np.repeat([0, 1], 3)
    fit = ROUTES["frame"](group, np.array([0, 1, 2, 1e7, 1e7, 1e7]), family="poisson", link="identity")
    close([fit.coef[0], fit.se[0]], [1, 3**-0.5], 1e-4)
    close(js.glm("y ~ 0 + x", dict(x=range(5), y=[0, 1, 3, 2, 5]), family="poisson", link="identity").coef, 1.1)
    with pytest.warns(js.FitWarning, match="edge"):
        close(ROUTES["frame"](group, 0 * group, family="poisson", link="identity").coef, 0, atol=1e-9)


def test_a_fit_is_never_worse_than_the_constant_model():
    y = np.array([-45, -47, 6, 5, -1, 7, 11, -4, 6, 7, -8, 4, 10, 46, 36, 53, 44, 51, 58, 52]) / 100
    t = np.linspace(0, 1, 20)
    best = optimize.least_squares(lambda b: y - 1 / (b[0] + b[1] * t), [8, -4], xtol=1e-15, ftol=1e-15, gtol=1e-15)
    close(ROUTES["frame"](t, y, link="inverse").coef, best.x, 1e-6)


def test_firth_on_wide_separated_data():
    X = np.random.default_rng(1).normal(size=(1500, 60))
    fit = ROUTES["frame"](X, X[:, 0] + X[:, 1] > 0, family="binomial", firth=True)
    leverage = fit.fitted * (1 - fit.fitted) * ((with_ones(X) @ fit.cov) * with_ones(X)).sum(1)
    close(with_ones(X).T @ (fit.residuals() + leverage * (0.5 - fit.fitted)), 0, atol=1e-7)


@pytest.mark.filterwarnings("ignore::jaxstat.FitWarning")
@pytest.mark.parametrize(
    ("family", "link", "edge"), [("poisson", "sqrt", 0), ("poisson", "identity", 0), ("binomial", "log", 1)]
)
def test_a_group_on_the_edge_adds_nothing_to_the_deviance(family, link, edge):
    rng = np.random.default_rng(0)
    for _ in range(8):
        inner = np.r_[0, 1, rng.poisson(2, 8), 0, 1] if family == "poisson" else np.r_[0, 1, rng.random(8) < 0.5, 0, 1]
        g = np.repeat(list("abc"), 6)
        fit = js.glm("y ~ g", {"g": g, "y": np.r_[inner, [edge] * 6]}, family=family, link=link)
        rest = js.glm("y ~ g", {"g": g[:12], "y": inner}, family=family)
        assert fit.status == js.Status.BOUNDARY
        np.testing.assert_allclose([fit.deviance, fit.loglik], [rest.deviance, rest.loglik], atol=1e-6)
        assert np.isfinite(fit.residuals("deviance")).all() and np.isfinite(fit.residuals("pearson")).all()
