from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close, quietly

import jaxstat as js


def data(family, n, signal=1.0, correlation=0.5):
    """Large means, a dummy, and rows sorted by the response, which is hardest on long sums."""
    rng = np.random.default_rng(0)
    Z = np.sqrt(1 - correlation) * rng.normal(size=(n, 3)) + np.sqrt(correlation) * rng.normal(size=(n, 1))
    Z[:, 2] = Z[:, 2] > 0
    eta = signal * Z @ [0.5, 0, 0.2]
    y = 1e6 + eta + rng.normal(size=n) if family == "gaussian" else 1.0 * (rng.logistic(size=n) < eta)
    return (Z + np.array([1e6, 2000, 0]))[np.argsort(y)], np.sort(y)


def agrees(coef, se, exact):
    assert coef.dtype == np.float32
    allowed = np.maximum(0.01 * exact.se, 4 * np.spacing(abs(exact.coef).astype(np.float32)))
    assert (abs(np.asarray(coef, float) - exact.coef) < allowed).all()
    close(se, np.broadcast_to(exact.se, se.shape), 1e-3)


@contextmanager
def mode(is_on):
    jax.config.update("jax_enable_x64", is_on)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", True)


def traced(family, X, y):
    return jax.jit(lambda *data: js.glm(*data, family=family, dtype="float32"))(X, y)


@pytest.mark.parametrize(("family", "is_on"), [("gaussian", True), ("binomial", False)])
def test_a_million_rows_with_large_means(family, is_on):
    X, y = data(family, 1_000_000)
    # With 64-bit mode off, JAX rounds the arguments of a jitted function.
    given = (X, y) if is_on else (X.astype(np.float32), y.astype(np.float32))
    exact, of_given = js.glm(X, y, family=family), js.glm(*given, family=family)
    with mode(is_on):
        for fit in (js.glm(X, y, family=family, dtype="float32"), js.glm(X, y[None], family=family, dtype="float32")):
            agrees(fit.coef, fit.se, exact)
        fit = traced(family, *given)
        agrees(fit.coef, fit.se, of_given)
        variances = jax.jit(lambda X: js.pca(X).variances)(given[0].astype(np.float32))
    close(variances, js.pca(given[0].astype(np.float32)).variances, 1e-5)


@pytest.mark.filterwarnings("error")
def test_what_is_built_on_a_fit_with_64_bit_mode_off():
    X, y = data("binomial", 1000)
    candidates = np.random.default_rng(1).normal(1e5, 1, (1000, 70))

    def results():
        fit = js.glm(X, y, family="binomial")
        own = js.mle(lambda b, row: -jax.nn.softplus((1 - 2 * row[1]) * (b[0] + b[1] * row[0])), [0.0, 0], (X[:, 1], y))
        batch, robust = js.glm(np.stack([X, X]), y, family="binomial"), js.lm(X, y, cov="HC1")
        return [
            batch[1],
            robust,
            fit.marginal_effects(),
            js.screen(fit, candidates),
            js.quantreg(X[:, :2], X[:, 2] + X[::-1, 1]),
            own,
        ], fit

    exact, double = results()
    with mode(False):
        single, fit = results()
        for found, expected in zip(single, exact, strict=True):
            agrees(found.coef, found.se, expected)
        draws, posterior, aic = (
            js.bootstrap(fit, 64, seed=0).draws,
            js.lda(X, y).posterior(),
            jax.jit(lambda f: f.aic)(fit),
        )
    assert draws.dtype == posterior.dtype == np.float32
    assert (abs(draws - js.bootstrap(double, 64, seed=0).draws) < 0.01 * double.se).all()
    close(posterior, js.lda(X, y).posterior(), 1e-6)
    close(aic, double.aic, 1e-3)


@pytest.mark.parametrize("hardship", [dict(signal=1e6), dict(correlation=1 - 1e-12)])
def test_beyond_single_precision_a_trace_gives_a_status_and_the_host_the_answer(hardship):
    X, y = data("gaussian", 500, **hardship)
    assert traced("gaussian", X, y).status != js.Status.OK
    with quietly():
        fit = js.lm(np.stack([X, X]), y, dtype="float32")
    agrees(fit.coef, fit.se, js.lm(X, y))


def test_what_rounding_would_spoil_in_a_batch_is_fitted_again():
    rng = np.random.default_rng(0)
    (X, e), counted = (rng.normal(size=(200, 2)), rng.normal(size=200)), 1.0 * (np.arange(200) >= 120)
    for y, options in [
        ((1e7 + e) * counted, dict(weights=counted)),
        (1e-22 * e, {}),
        (rng.binomial(10**8, 1 / (1 + np.exp(-9 - 0.1 * X[:, 0]))), dict(family="binomial", trials=1e8)),
        (rng.poisson(1e8, 200), dict(family="poisson", offset=np.log(1e8))),
        (1 + 1e-6 * e, dict(link="log")),
    ]:
        fit = js.glm(X, np.stack([y, y]), dtype="float32", **options)
        agrees(fit.coef, fit.se, js.glm(X, y, **options))


def test_an_exact_fit_of_single_precision_data_is_kept():
    x = np.arange(20, dtype=np.float32)
    fit = traced("gaussian", jnp.asarray(x), 3 * x + 1)
    assert fit.status == js.Status.OK
    close(fit.coef, [1, 3], 1e-5)
