import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import close, quietly, sample, with_ones

import jaxstat as js

N = 300


def columns(X, y, count, seed=0):
    """Ordinary columns, and then: missing values, constant, aliased, separating, far off, infinite, empty, close."""
    rng = np.random.default_rng(seed)
    G = rng.normal(size=(len(X), count)) + X[:, :1]
    G[rng.random(len(X)) < 0.2, -8] = np.nan
    G[:, -7], G[:, -6], G[:, -5] = 0.1, X[:, 0] - 2 * X[:, 1], (y == y[10]) & (np.arange(len(X)) < 40)
    G[:, -4] = 1e6 + G[:, -4]
    G[7, -3], G[:, -2], G[:, -1] = np.inf, np.nan, X[:, 1] + 1e-4 * G[:, -1]
    return G


@pytest.mark.parametrize(
    ("family", "link", "options", "count"),
    [
        ("gaussian", "identity", {}, 240),
        ("gaussian", "identity", dict(cov="HC3"), 10),
        ("binomial", "logit", {}, 240),
        ("binomial", "probit", dict(cov="expected"), 240),
        ("binomial", "logit", dict(firth=True), 10),
        ("poisson", "log", dict(ridge=2.0), 10),
        ("poisson", "log", dict(cluster=np.arange(N) % 17), 10),
        ("quasipoisson", "log", {}, 240),
        ("gamma", "inverse", {}, 10),
    ],
)
def test_each_candidate_equals_its_own_fit(family, link, options, count):
    X, y = sample(family, link, N)
    y[3], G = np.nan, columns(X, y, count)
    options = dict(options, family=family, link=link, freq=np.arange(N) % 3, offset=X[:, 0] ** 2 / 30)
    plain = not {"firth", "ridge", "cluster"} & set(options) and options.get("cov") != "HC3"
    with quietly():
        fit = js.glm(X, y, **options)
        wald, lrt = js.screen(fit, G), js.screen(fit, G, test="lrt") if plain else None
        assert list(wald.status[-3:-1]) == [js.Status.INVALID] * 2 and np.isnan(wald.pvalue[-3:-1]).all()
        for j in (0, 1, -8, -7, -6, -5, -4, -1):
            big = js.glm(pd.DataFrame(np.c_[X, G[:, j]]), y, **options)
            assert wald.status[j] == big.status
            for field in ("coef", "se", "stat", "pvalue"):
                close(getattr(wald, field)[j], getattr(big, field)[-1], 1e-6, 1e-8)
            if plain:
                small = js.glm(pd.DataFrame(X), np.where(np.isnan(G[:, j]), np.nan, y), **options)
                scaled = (small.deviance - big.deviance) / big.dispersion
                expected = scaled if family == "quasipoisson" else 2 * (big.loglik - small.loglik)
                close(lrt.stat[j], expected if big.rank > small.rank else np.nan, 1e-6, 1e-7)


@pytest.mark.parametrize("count", [10, 2000])
@pytest.mark.parametrize(("family", "link"), [("gaussian", "Identity"), ("binomial", "Probit"), ("gamma", "Log")])
def test_score_tests_are_statsmodels(family, link, count):
    X, y = sample(family, link.lower(), N)
    G = columns(X, y, count)
    G[:5, 2:-8:2] = np.nan
    with quietly():
        fit = js.glm(X, y, family=family, link=link.lower())
        score, wald = js.screen(fit, G, test="score"), js.screen(fit, G[:, :4])
    for j in (0, 2, -8, -5, -4):
        rows = ~np.isnan(G[:, j])
        model = getattr(sm.families, family.title())(getattr(sm.families.links, link)())
        null = sm.GLM(y[rows], with_ones(X[rows]), model).fit(tol=1e-13)
        extra = G[rows, j] - G[rows, j].mean()
        close(score.stat[j], null.score_test(exog_extra=extra[:, None], observed=False)[0][0], 1e-5)
    assert list(score.status[-7:-5]) == [js.Status.RANK_DEFICIENT] * 2
    close(pickle.loads(pickle.dumps(score)).coef[:4], wald.coef)


def test_a_users_family_and_the_negative_binomial():
    rng = np.random.default_rng(0)
    X, G = rng.normal(size=(N, 2)), rng.normal(size=(N, 3))
    y = rng.poisson(np.exp(1 + X[:, 0] / 2) * rng.gamma(3, 1 / 3, N))
    own, built_in = (js.glm(X, y, family=f) for f in (js.Family(lambda eta, y: y * eta - jnp.exp(eta)), "poisson"))
    for test in ("wald", "lrt", "score"):
        close(js.screen(own, G, test=test).stat, js.screen(built_in, G, test=test).stat, 1e-6)
    small, big = (js.glm(Z, y, family="negative_binomial") for Z in (X, np.c_[X, G[:, 2]]))
    close(js.screen(small, G, test="lrt").stat[2], 2 * (big.loglik - small.loglik), 1e-6)
    close(js.screen(small, G, test="score").stat[2], big.stat[-1] ** 2, 0.2)


def test_narrow_types_frames_batches_and_groups():
    X, Y = sample("gaussian", "identity", N, members=(3,))
    G = np.random.default_rng(0).integers(3, size=(N, 4))
    expected = np.array([[js.lm(np.c_[X, g], y).stat[-1] for g in G.T] for y in Y])
    for given in (G.astype(np.int8), G.astype(np.float32), pd.DataFrame(G, columns=list("abcd")), jnp.asarray(G)):
        close(js.screen(js.lm(X, Y), given).stat, expected)
    result = js.screen(js.lm(X, Y), pd.DataFrame(G, columns=list("abcd")))
    assert result.table().loc[(2, "c"), "stat"] == result.stat[2, 2] and "member" in str(result)
    Y[1, 0] = np.nan
    close(js.screen(js.lm(X, Y), G).stat[1, 0], js.lm(np.c_[X, G[:, 0]], Y[1]).stat[-1])
    by = np.arange(N) % 2
    close(js.screen(js.lm(X, Y[0], by=by), G).se[:, 3], js.lm(np.c_[X, G[:, 3]], Y[0], by=by).se[:, -1])


def test_refusals():
    d = js.datasets.investment()
    fit = js.lm("invest ~ value", d)
    for arguments, options, message in [
        ((fit, np.ones((3, len(d)))), {}, "transpose"),
        ((fit, d[["capital", "firm"]]), {}, "firm"),
        ((fit, d[["capital"]][::-1]), {}, "indexes"),
        ((js.lm("invest ~ value", d, cluster="firm"), d.capital), dict(test="lrt"), "sandwich"),
    ]:
        with pytest.raises(js.DataError, match=message):
            js.screen(*arguments, **options)
