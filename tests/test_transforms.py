import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import central_difference, close, quietly, same_fit, sample

import jaxstat as js
from jaxstat.engine import kernels
from jaxstat.inference.distributions import f_critical, f_tail

EVERY_LINK = [
    ("binomial", "logit", {}),
    ("binomial", "probit", dict(cov="expected")),
    ("binomial", "cloglog", {}),
    ("poisson", "identity", {}),
    ("quasipoisson", "sqrt", {}),
    ("gamma", "inverse", {}),
    ("gaussian", "log", {}),
    ("gaussian", "identity", {}),
    ("binomial", "logit", dict(firth=True)),
]


@pytest.mark.parametrize(("family", "link", "options"), EVERY_LINK)
def test_derivatives_match_finite_differences(family, link, options):
    X, y = sample(family, link, n=90)
    y = y if family in ("gamma", "gaussian") else 0.1 + 0.7 * y
    rng = np.random.default_rng(1)
    moves = [rng.normal(size=shape) for shape in (X.shape, *[y.shape] * 4)]

    def results(t, wrap=lambda X: X):
        rows = dict(weights=1 + t[2] * moves[2], freq=2 + t[3] * moves[3], offset=t[4] * moves[4])
        fit = js.glm(wrap(X + t[0] * moves[0]), y + t[1] * moves[1], family=family, link=link, **rows, **options)
        return jnp.concatenate([fit.coef, fit.se, jnp.stack([fit.deviance, fit.dispersion])])

    expected = central_difference(lambda t: results(t, pd.DataFrame), np.zeros(5))
    close(jax.jit(jax.jacrev(results))(np.zeros(5)), expected, 2e-6, 2e-7)


def test_second_derivatives_in_every_order_of_modes():
    X, y = sample("binomial", "probit", n=60)

    def summary(t):
        fit = js.glm(X * jnp.exp(t[0] * X), y, family="binomial", link="probit", weights=jnp.exp(t[1] * X[:, 0]))
        return fit.coef[1] * fit.se[2]

    at = np.array([0.1, -0.2])
    expected = central_difference(jax.jit(jax.grad(summary)), at)
    close(jax.jit(jax.hessian(summary))(at), expected, 1e-6)
    close(jax.jit(jax.jacrev(jax.jacrev(summary)))(at), expected, 1e-6)


def test_tests_and_limits_inside_jit_and_their_derivatives():
    X, y = sample("gaussian", "identity", n=12)

    def results(freq):
        fit = js.lm(X, y, freq=freq, intercept=False)
        parts = (fit.pvalue, fit.confint(0.9), fit.confint(method="scheffe"), fit.f_test.pvalue, fit.adj_r2, fit.bic)
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    freq = np.linspace(1, 2, 12)
    close(jax.jit(results)(freq), results(freq))
    close(jax.jit(jax.jacfwd(results))(freq), central_difference(results, freq), 1e-5, 1e-8)


@pytest.mark.parametrize("df1", [1, 2, 7, 300])
def test_traced_distributions(df1):
    df2 = np.array([0.7, 1, 3, 30, 1e3, 9e5, 2e6, 1e10, np.inf])[:, None]
    tail = np.array([0.999, 0.9, 0.5, 0.05, 1e-6, 1e-30])
    x = np.asarray(f_critical(jnp.asarray(tail), df1, df2))
    expected = np.where(np.isinf(df2), stats.chi2.sf(df1 * x, df1), stats.f.sf(x, df1, np.minimum(df2, 1e10)))
    close(expected, np.broadcast_to(tail, x.shape), 2e-6, 0)
    close(f_tail(jnp.asarray(x), df1, df2), expected, 2e-6, 0)
    close(f_critical(tail, df1, df2[:-1]), x[:-1], 1e-5, 0)


def test_vmap_reaches_the_shared_design_kernel_and_returns_a_batch(monkeypatch):
    X, Y = sample("poisson", "log", n=700, members=(71,))
    Y[5] = 0
    sizes = []
    kernel = kernels.fit_shared
    monkeypatch.setattr(kernels, "fit_shared", lambda *args: sizes.append(args[-1]) or kernel(*args))
    fit = jax.vmap(lambda y: js.glm(X, y, family="poisson"))(Y)
    assert sizes and min(sizes) > 1 and isinstance(fit.coef, jax.Array)
    assert max(leaf.size for leaf in jax.tree.leaves(fit)) == Y.size
    with quietly():
        batch = js.glm(X, Y, family="poisson")
    good = np.arange(71) != 5
    same_fit(fit[good], batch[good], ("coef", "se", "null_deviance", "fitted", "status"))
    assert fit.status[5] == js.Status.SEPARATED and not np.isfinite(fit.coef[5]).any()
    assert "70 OK" in str(fit)
    close(jax.vmap(lambda member: member.coef[1] / member.se[1])(batch), batch.stat[:, 1])


def test_nested_vmap_and_batches():
    rng = np.random.default_rng(0)
    X, Y, W = rng.normal(size=(2, 20, 2)), rng.normal(size=(3, 20)), rng.uniform(size=(4, 20))
    by_design = jax.jit(jax.vmap(lambda X: js.lm(X, Y)))(X)
    same_fit(by_design[1][2], js.lm(X[1], Y[2]))
    close(by_design.r2[1], js.lm(X[1], Y).r2)
    crossed = jax.jit(jax.vmap(lambda w: jax.vmap(lambda y: js.lm(X[0], y, weights=w).se)(Y)))(W)
    close(crossed[3], js.lm(X[0], Y, weights=W[3]).se)


def test_rows_and_members_without_estimates_spoil_no_derivative():
    X, Y = sample("poisson", "log", n=40, members=(3,))
    X = np.c_[X, X[:, 0]]
    X[0, 1], X[1], Y[1, 7], Y[2, 3] = np.nan, 1e6, -1, np.nan
    weights = np.r_[1.0, 0, np.ones(38)]

    def results(X):
        fit = js.glm(X, Y, family="poisson", weights=weights)
        return fit.coef + fit.stat + fit.loglik[:, None]

    reverse, forward = jax.jit(lambda X: (jax.jacrev(results)(X), jax.jacfwd(results)(X)))(X)
    for jacobian in (reverse, forward):
        assert np.isfinite(jacobian[::2, :3]).all() and (jacobian[::2, :3, :2] == 0).all()
        assert np.isnan(jacobian[1]).any((1, 2)).all() and np.isnan(jacobian[:, 3]).any((1, 2)).all()
    close(reverse[::2, :3], forward[::2, :3])

    def clean(column):
        fit = js.glm(np.c_[X[2:, 0], column], Y[0, 2:], family="poisson")
        return fit.coef + fit.stat + fit.loglik

    close(reverse[0, :3, 2:, 1], central_difference(clean, X[2:, 1]), 1e-5, 1e-7)


def test_the_derivative_in_a_frequency_of_zero():
    X, y = sample("gaussian", "identity", n=15)
    freq = np.r_[0.0, np.ones(14)]

    def results(freq):
        fit = js.glm(X, y, family="gamma", freq=freq)
        return jnp.stack([fit.se[1], fit.deviance, fit.loglik, fit.null_deviance])

    close(jax.jit(jax.jacrev(results))(freq)[:, 0], (results(np.r_[1e-7, freq[1:]]) - results(freq)) / 1e-7, 1e-4)


def test_a_tall_fit_inside_jit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70_001, 8)) + 50
    y = rng.poisson(np.exp(0.1 * X[:, 0] - 5))
    X[11, 2] = np.nan
    same_fit(jax.jit(lambda X: js.glm(X, y, family="poisson"))(X), js.glm(X, y, family="poisson"))


def test_results_hold_the_inputs_kind_of_array():
    X, y = sample("poisson", "log")
    on_host, on_device = js.glm(X, y, family="poisson"), js.glm(jnp.asarray(X), y, family="poisson")
    for field in ("coef", "se", "pvalue", "fitted"):
        assert type(getattr(on_host, field)) is np.ndarray and isinstance(getattr(on_device, field), jax.Array)
    same_fit(on_host, on_device)
    assert on_host.status is js.Status.OK and str(on_host) == str(on_device)
    close(jax.grad(lambda row: on_host.predict(row[None])[0])(X[0]), on_host.fitted[0] * on_host.coef[1:])
    close(jax.jit(lambda t: t * js.glm(X, np.stack([y, y]), family="poisson").loglik)(2.0), 2 * on_host.loglik)
    close(jax.jit(lambda fit: fit.aic)(on_host), on_host.aic)


def test_a_batch_lowers_for_accelerators():
    X, Y = sample("binomial", "logit", members=(3,))
    exported = jax.export.export(
        jax.jit(lambda Y: js.glm(X, Y, family="binomial").confint()), platforms=["cuda", "tpu"]
    )
    assert exported(Y).out_avals[0].shape == (3, 3, 2)


FROM_SINGULAR_VECTORS = {
    "wide pca": lambda X: js.pca(X.T).scores[0, 1],
    "square pca": lambda X: js.pca(X[:4]).scores[0, 1],
    "lda": lambda X: js.lda(X, np.arange(18) % 3, classes=[0, 1, 2]).transform(X[:2])[0, 0],
    "region": lambda X: js.lm(X, np.cos(np.arange(18))).region().directions[0, 1],
}


@pytest.mark.parametrize("function", FROM_SINGULAR_VECTORS.values(), ids=FROM_SINGULAR_VECTORS)
def test_compiled_gradients_of_singular_vectors(function):
    X = np.random.default_rng(0).normal(size=(18, 4))
    close(jax.jit(jax.grad(function))(X), central_difference(function, X), 1e-5, 1e-7)
