import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import norm
from support import central_difference, close, same_fit, sample, with_ones

import jaxstat as js


def logit(params, row):
    eta = row["x"] @ params["beta"]
    return row["y"] * eta - jnp.logaddexp(0, eta)


def normal(params, y):
    return norm.logpdf(y, params["mean"], params["sd"])


X, y = sample("binomial", "logit")
DATA, INIT = dict(x=with_ones(X), y=y), dict(beta=np.zeros(3))


def test_the_logit_likelihood_gives_the_glm():
    rng = np.random.default_rng(0)
    options = dict(weights=rng.integers(0, 3, len(y)), freq=rng.integers(1, 3, len(y)))
    holed = np.where(np.arange(len(y)) == 4, np.nan, y)
    for more in ({}, dict(cov="HC1"), dict(cluster=np.arange(len(y)) % 11)):
        fit, glm = (
            js.mle(logit, INIT, dict(DATA, y=holed), **options, **more),
            js.glm(X, holed, family="binomial", **options, **more),
        )
        same_fit(fit, glm, ("coef", "cov", "pvalue", "loglik", "bic", "nobs", "n_missing", "df_resid"))
    used = options["weights"] > 0
    close(fit.influence()[used], glm.influence()[used])
    assert fit.names == ["beta[0]", "beta[1]", "beta[2]"] and "beta[2]" in str(fit)
    close(fit.test("beta[1] = beta[2]").stat, glm.test("x0 = x1").stat)
    fit, glm = js.mle(logit, INIT, DATA), js.glm(X, y, family="binomial")
    close(fit.confint(method="profile"), glm.confint(method="profile"), 1e-6)
    for kind in ("pairs", "bayesian"):
        ours, theirs = (js.bootstrap(f, 50, seed=3, kind=kind) for f in (fit, glm))
        close(ours.draws, theirs.draws, 1e-6)
    for method in ("bca", "studentized"):
        close(ours.confint(method=method), theirs.confint(method=method), 1e-5)


@pytest.mark.parametrize("optimizer", ["lbfgs", optax.adam(0.05), optax.sgd(1.0)])
def test_any_optimizer_reaches_the_same_fit(optimizer):
    same_fit(js.mle(logit, INIT, DATA, optimizer=optimizer), js.mle(logit, INIT, DATA))
    with pytest.raises(js.ConvergenceError):
        js.mle(logit, INIT, DATA, optimizer=optimizer, max_iter=1)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_constraints_and_pytrees(scale):
    values = scale * np.random.default_rng(0).normal(3, 2, 70_000 if scale == 1 else 50)
    fit = js.mle(normal, dict(sd=1, mean=0), values, constraints=dict(sd="positive"))
    close([fit.params["mean"], fit.params["sd"]], [values.mean(), values.std()], atol=0)
    close([fit.params_se["mean"], fit.params_se["sd"]], values.std() / np.sqrt([len(values), 2 * len(values)]), atol=0)
    close(fit.delta(lambda p: p["sd"] ** 2).se, values.var() * np.sqrt(2 / len(values)), atol=0)
    assert fit.unravel([1, 2]) == dict(mean=1, sd=2)


def test_a_frame_with_infinities_integers_and_text():
    d = pd.DataFrame(dict(low=[-np.inf, 0, 1, 0.5] * 3, group=[0, 1] * 6, y=np.arange(12.0) % 5, site=list("abc") * 4))
    fit = js.mle(
        lambda p, r: -((r["y"] - p[r["group"]]) ** 2) / 2 * (r["y"] > r["low"] - 9), np.zeros(2), d, cluster="site"
    )
    close(fit.coef, d.groupby("group").y.mean())
    assert js.bootstrap(fit, 8, seed=0).freq(0)[::3].std() == 0


def test_a_flat_direction_a_saddle_and_an_edge_get_their_status():
    values = np.array([1.0, 2, 4, 5])
    for form in (jnp.add, jnp.multiply):
        with pytest.warns(js.FitWarning, match="flat.*'a', 'b'"):
            fit = js.mle(
                lambda p, y, f=form: norm.logpdf(y, f(p["a"], p["b"]), p["s"]), dict(a=0.5, b=1.0, s=1.0), values
            )
        assert fit.status == js.Status.RANK_DEFICIENT and fit.rank == 2
        close(fit.coef, [np.nan, np.nan, values.std()])
        if form is jnp.add:
            close([*fit.contrast("a + b").coef, *fit.contrast("a + b").se], [3, values.std() / 2])
    with pytest.raises(js.ConvergenceError, match="saddle"):
        js.mle(lambda p, y: norm.logpdf(y, p[0] * p[1]), np.zeros(2), values)
    with pytest.raises(js.ConvergenceError):
        js.mle(logit, INIT, dict(DATA, y=X[:, 0] > 0))
    with pytest.warns(js.FitWarning, match="'extra'.*edge"):
        fit = js.mle(
            lambda p, y: norm.logpdf(y, p["m"], jnp.sqrt(9 + p["extra"])),
            dict(m=0.0, extra=1.0),
            values,
            constraints=dict(extra="positive"),
        )
    assert fit.status == js.Status.BOUNDARY
    close(np.c_[fit.coef, fit.se], [[0, np.nan], [3, 1.5]])
    with pytest.warns(js.FitWarning):
        assert (
            js.mle(lambda p, y: y * jnp.log(p["p"]), dict(p=0.5), values, constraints=dict(p="unit")).params["p"] == 1
        )


def test_batches_through_vmap():
    Y = np.random.default_rng(0).normal(size=(1500, 400))
    Y[2, 0] = np.inf
    fit = jax.vmap(lambda y: js.mle(normal, dict(mean=0.0, sd=1.0), y, constraints=dict(sd="positive")))(Y)
    assert len(fit) == 1500 and fit.status[2] == js.Status.INVALID and np.isnan(fit.coef[2]).all()
    close(fit.params["sd"][3:], Y[3:].std(1))
    same_fit(fit[7], js.mle(normal, dict(mean=0.0, sd=1.0), Y[7], constraints=dict(sd="positive")))
    for method in ("wald", "profile"):
        limits = fit[3:].confint(0.9, method)
        close(
            ((limits[..., 0] < np.array([0, 1])) & (np.array([0, 1]) < limits[..., 1])).mean(0),
            0.9,
            0,
            3 * np.sqrt(0.09 / 1497),
        )


def test_derivatives_in_data_weights_and_closed_over_values():
    values = np.random.default_rng(0).standard_t(4, 30)

    def results(at, power=2):
        def loglik(p, y):
            return jax.scipy.stats.t.logpdf(y, at[0], p["mean"], p["sd"]) - p["mean"] ** power / 90

        options = dict(weights=at[2] ** values, constraints=dict(sd="positive"))
        fit = js.mle(loglik, dict(mean=0.0, sd=1.0), values + at[1] * values**2, **options)
        return jnp.concatenate([fit.coef, fit.se, fit.loglik[None]])

    at, gradient = np.array([4.0, 0.02, 1.1]), jax.jit(jax.jacrev(results))
    close(gradient(at), central_difference(jax.jit(results), at, 1e-4), 1e-5, 1e-8)
    close(jax.jit(jax.jacfwd(gradient))(at), central_difference(gradient, at, 1e-4), 1e-4, 1e-7)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("not finite at init.*row 2", lambda: js.mle(lambda p, y: jnp.log(y) - p**2, 1.0, [1, 2, -1.0])),
        (r"returns shape \(3,\)", lambda: js.mle(lambda p, row: row["x"] * p["beta"], INIT, DATA)),
        ("cannot be traced", lambda: js.mle(lambda p, y: p if y > 0 else -p, 1.0, y)),
        (
            "constraints names 'sigma'",
            lambda: js.mle(normal, dict(mean=0, sd=1), y, constraints=dict(sigma="positive")),
        ),
        ("sd = 0", lambda: js.mle(normal, dict(mean=0, sd=0), y, constraints=dict(sd="positive"))),
        ("same rows", lambda: js.mle(logit, INIT, dict(DATA, y=y[1:]))),
        ("weights must be", lambda: js.mle(logit, INIT, DATA, weights=-y)),
        ("cov='HC3'", lambda: js.mle(logit, INIT, DATA, cov="HC3")),
        ("optimizer must", lambda: js.mle(logit, INIT, DATA, optimizer="bfgs")),
        ("predict needs a mean", lambda: js.mle(logit, INIT, DATA).predict(X)),
        ("needs a sampler", lambda: js.bootstrap(js.mle(logit, INIT, DATA), kind="parametric")),
    ],
)
def test_bad_input_names_its_cause(message, call):
    with pytest.raises(js.DataError, match=message):
        call()


def _through_a_product(p, row):
    return norm.logpdf(row[1], row[0] @ (p[:6] * jnp.exp(p[6])), jnp.exp(p[6]))


def _two_predictors(p, row):
    return norm.logpdf(row[1], row[0][:4] @ p[:4], jnp.exp(row[0][3:] @ p[4:] / 4))


def _with_a_branch_on_the_parameters(p, row):
    z = (row[1] - row[0] @ p[:6]) / jnp.exp(p[6])
    return jnp.where(z > 0, -z * z / 2, -z * z) - p[6] - (p[:3] ** 2).sum() / 100


@pytest.mark.parametrize("loglik", [_through_a_product, _two_predictors, _with_a_branch_on_the_parameters])
def test_the_covariance_inverts_the_whole_autodiff_hessian(loglik):
    rng = np.random.default_rng(0)
    Z, weights = with_ones(rng.normal(size=(200, 5))), rng.uniform(1, 2, 200)
    data = (Z, Z[:, 1] + rng.normal(size=200))
    fit = js.mle(loglik, np.zeros(7), data, weights=weights)

    def total(p):
        return weights @ jax.vmap(loglik, (None, 0))(p, data)

    close(jax.jit(jax.grad(total))(fit.coef), 0, atol=1e-7)
    close(fit.cov, np.linalg.inv(-jax.jit(jax.hessian(total))(fit.coef)))


def test_a_variable_that_changes_after_repeated_calls_is_seen():
    values, state = np.arange(9.0), dict(shift=0.0)

    def loglik(mean, y):
        return -((y + state["shift"] - mean) ** 2)

    for state["shift"] in (0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 0.0):
        close(js.mle(loglik, 0.0, values).coef, [4 + state["shift"]])


def _gappy():
    y = np.arange(20.0)
    return y, np.where(y >= 12, 1.0, np.nan)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize(
    ("data", "read"),
    [
        (lambda y, gaps: pd.DataFrame({"y": y, "gaps": gaps, "lists": [[1]] * 20}), lambda row: row["y"]),
        (lambda y, gaps: {"y": y, "gaps": gaps, "text": ["a"] * 20, "more": np.full(20, "b")}, lambda row: row["y"]),
        (lambda y, gaps: (gaps, y), lambda row: (row[0] + 1, row[1])[1]),
        (lambda y, gaps: np.c_[gaps, y, gaps], lambda row: row[1]),
        (lambda y, gaps: np.c_[gaps, y, 0 * y], lambda row: row[1:].sum()),
        (lambda y, gaps: np.c_[y, gaps], lambda row: next(iter(row))),
    ],
)
def test_gaps_in_what_the_likelihood_does_not_read_drop_no_rows(data, read, wrap):
    fit = js.mle(wrap(lambda p, row: -((read(row) - p[0]) ** 2) / 2), np.zeros(1), data(*_gappy()))
    assert (fit.nobs, fit.n_missing) == (20, 0)
    np.testing.assert_allclose(fit.coef, 9.5)


def test_a_gap_that_is_only_compared_still_drops_its_row():
    y, gaps = _gappy()
    data = {"y": y, "gaps": gaps, "text": ["a"] * 20}
    small = js.mle(lambda p, row: -((row["y"] - p[0]) ** 2) / 2, np.zeros(1), data)
    big = js.mle(lambda p, row: -((row["y"] - p[0] * (row["gaps"] > 0)) ** 2) / 2 - p[1] ** 2, np.zeros(2), data)
    assert (big.nobs, big.n_missing) == (8, 12)
    with pytest.raises(js.DataError, match="different rows"):
        js.compare(small, big)
    with pytest.raises(js.DataError, match="'text' must be numeric"):
        js.mle(lambda p, row: row["text"] * p[0], np.zeros(1), data)


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int16, np.uint64])
def test_narrow_integers_do_not_wrap(kind):
    age = np.arange(20, 120).astype(kind)

    def loglik(p, row):
        return -((row["age"] * row["age"] * row["age"] / 1000 + (row["age"] - 60) - p[0]) ** 2)

    for data in ({"age": age}, pd.DataFrame({"age": age})):
        np.testing.assert_allclose(
            js.mle(loglik, np.zeros(1), data).coef, np.mean((1.0 * age) ** 3 / 1000 + age - 60.0)
        )
