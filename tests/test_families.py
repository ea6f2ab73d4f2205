import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import LogisticRegression, Ridge
from support import central_difference, close, quietly, same_fit, sample, with_ones

import jaxstat as js

POISSON = js.Family(
    lambda eta, y: y * eta - jnp.exp(eta) - jax.lax.lgamma(y + 1),
    mean=jnp.exp,
    variance=jnp.exp,
    sample=lambda key, eta: jax.random.poisson(key, jnp.exp(eta)),
)
NORMAL = js.Family(
    lambda eta, y, log_sd: jax.scipy.stats.norm.logpdf(y, eta, jnp.exp(log_sd)),
    extra={"log_sd": 0.0},
    mean=lambda eta, log_sd: eta,
)


def test_a_users_poisson_equals_the_built_in_one():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(700, 2)), np.arange(700) < 20]
    Y = rng.poisson(np.exp(rng.normal(1, 1.5, (1600, 1)) + 0.3 * X[:, 0]))
    Y[3, :20] = 0
    with quietly():
        for y, options in ((Y, {}), (Y[0], dict(offset=X[:, 1], cov="expected")), (Y[3], dict(cov="HC3"))):
            own, built_in = (
                js.glm(X if y.ndim > 1 else pd.DataFrame(X), y, family=f, **options) for f in (POISSON, "poisson")
            )
            same_fit(own, built_in, ("coef", "se", "loglik", "aic", "status", "fitted"))
    own = js.glm(pd.DataFrame(X), Y[0], family=POISSON)
    close(js.bootstrap(own, 600, seed=0, kind="parametric").se, own.se, 0.1)
    boot = js.bootstrap(own, 20, seed=0)
    close(boot.draws[4], js.glm(pd.DataFrame(X), Y[0], family="poisson", freq=boot.freq(4)).coef)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_extras_are_estimated_jointly(scale):
    X, Y = sample("gaussian", "identity", members=(3,))
    fit, exact = js.glm(X, scale * Y, family=NORMAL), js.lm(X, scale * Y)
    close(fit.coef, exact.coef, atol=0)
    close(fit.se, exact.se * np.sqrt(147 / 150), atol=0)
    close([fit.extra["log_sd"], fit.aic], [np.log(exact.sigma_mle), exact.aic])
    close(fit.extra_se["log_sd"], 300**-0.5)
    close(fit[1].marginal_effects().coef, exact.coef[1, 1:], atol=0)
    assert "log_sd" in str(fit[0])


def test_a_family_reads_its_variables_afresh_and_is_differentiable_in_them():
    X, y = sample("gaussian", "identity", n=40)
    state = {}
    family = js.Family(lambda eta, y, s: jax.scipy.stats.t.logpdf(y, state["df"], eta, jnp.exp(s)), extra={"s": -2.0})

    def results(at):
        state["df"] = at[0]
        fit = js.glm(X, y + at[1] * X[:, 0] ** 2, family=family)
        return jnp.concatenate([fit.coef, fit.se, fit.extra["s"][None]])

    at, compiled = np.array([5.0, 0.0]), jax.jit(results)
    close(results(np.array([3.0, 0])), compiled(np.array([3.0, 0])))
    close(results(at), compiled(at))
    gradient = jax.jit(jax.jacrev(results))
    close(gradient(at), central_difference(compiled, at, 1e-4), 1e-5, 1e-8)
    close(jax.jit(jax.jacfwd(gradient))(at), central_difference(gradient, at, 1e-4), 1e-4, 1e-7)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("cannot be traced", lambda X, y: js.glm(X, y, family=js.Family(lambda eta, y: -np.abs(np.asarray(y) - eta)))),
        (r"returns shape \(2,\)", lambda X, y: js.glm(X, y, family=js.Family(lambda eta, y: jnp.stack([eta, y])))),
        (
            "not finite at the start.*row 1,",
            lambda X, y: js.glm(
                X,
                y - 9 * (np.arange(len(y)) == 1),
                family=js.Family(lambda eta, y: jnp.log(y + 1) * eta - jnp.exp(eta)),
            ),
        ),
        ("family's mean", lambda X, y: js.glm(X, y, family=js.Family(POISSON.loglik)).fitted),
        (
            "family's sample",
            lambda X, y: js.bootstrap(js.glm(X, y, family=js.Family(POISSON.loglik)), kind="parametric"),
        ),
        ("no deviance", lambda X, y: js.glm(X, y, family=POISSON).deviance),
        ("link= does not apply", lambda X, y: js.glm(X, y, family=POISSON, link="log")),
        ("theta must be positive", lambda X, y: js.glm(X, y, family="negative_binomial", theta=0)),
        ("ridge must be", lambda X, y: js.glm(X, y, ridge=-1)),
    ],
)
def test_what_a_family_lacks_or_gets_wrong_is_named(message, call):
    X, y = sample("poisson", "log")
    with pytest.raises(js.DataError, match=message):
        call(pd.DataFrame(X), y)


def overdispersed(members, n=300, seed=0, theta=2.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, rng.negative_binomial(theta, theta / (theta + np.exp(1.5 + 0.4 * X[:, 0])), (members, n))


def test_the_negative_binomial_agrees_with_statsmodels():
    X, Y = overdispersed(5)
    offset = X[:, 1] ** 2 / 9
    fit = js.glm(X, Y, family="negative_binomial", offset=offset)
    peer = sm.NegativeBinomial(Y[2], with_ones(X), offset=offset).fit(
        method="newton", disp=0, start_params=[1.5, 0.4, 0, 0.5]
    )
    close([*fit.coef[2], 1 / fit.theta[2], *fit.se[2], fit.aic[2]], [*peer.params, *peer.bse[:3], peer.aic], 1e-6)
    given = js.glm(X, Y, family="negative_binomial", offset=offset, theta=fit.theta, cov="expected")
    peer = sm.GLM(Y[2], with_ones(X), sm.families.NegativeBinomial(alpha=1 / fit.theta[2]), offset=offset).fit(
        tol=1e-13
    )
    close([*given.coef[2], *given.se[2], given.aic[2]], [*peer.params, *peer.bse, peer.aic], 1e-6)
    for one in (fit[2], given[2], js.glm(pd.DataFrame(X), Y[2], family="negative_binomial", offset=offset)):
        close(
            [one.deviance, one.null_deviance, *one.residuals("pearson")],
            [peer.deviance, peer.null_deviance, *peer.resid_pearson],
            1e-6,
        )
    assert "theta" in str(fit[2])
    boot = js.bootstrap(fit[2], 500, seed=0, kind="parametric", statistic=lambda f: jnp.append(f.coef, f.theta))
    close(boot.se[:3], given.se[2], 0.1)


@pytest.mark.parametrize("n", [6, 200])
def test_theta_is_the_maximum_or_infinite(n):
    rng = np.random.default_rng(1)
    group = np.arange(n) % 2
    mean = np.exp(rng.normal(3, 1.5, (400, 1)) + rng.normal(0, 1.5, (400, 1)) * group)
    Y = rng.poisson(mean * np.where(np.arange(400)[:, None] % 2, rng.gamma(5, 0.2, mean.shape), 1))
    with quietly():
        fit, poisson = (js.glm(group, Y, family=family) for family in ("negative_binomial", "poisson"))
    limit = np.isinf(fit.theta)
    assert fit.status.max() == js.Status.BOUNDARY and 0.2 < limit.mean() < 0.8
    assert ((fit.status == js.Status.BOUNDARY) == (limit & (poisson.status == 0))).all()
    same_fit(fit[limit], poisson[limit], ("coef", "se", "loglik", "deviance"))
    # With one factor the means do not depend on theta, so a grid finds the maximum.
    theta = np.exp(np.linspace(-3, 12, 150))[:, None, None]
    best = stats.nbinom.logpmf(Y, theta, theta / (theta + poisson.fitted)).sum(-1).max(0)
    assert (fit.loglik > best - 1e-6).all()


def test_ridge_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 40)) * np.logspace(-2, 2, 40) + 5, rng.integers(0, 2, 30)
    peer = LogisticRegression(alpha=3, solver="newton-cholesky", tol=1e-13).fit(X, y)
    batch = js.glm(X, y, family="binomial", ridge=[0.5, 3])
    for fit in (js.glm(X, y, family="binomial", ridge=3), batch[1]):
        close(fit.coef, np.append(peer.intercept_, peer.coef_), 1e-6, 1e-9)
        information = with_ones(X).T * (fit.fitted * (1 - fit.fitted)) @ with_ones(X) + np.diag([0] + [3] * 40)
        close(fit.se, np.sqrt(np.diag(np.linalg.inv(information))), 1e-6)
    X = np.c_[X[:, :3], X[:, 0], np.ones(30)]
    peer = Ridge(2).fit(X, y)
    close(js.glm(X, y, ridge=2).coef, np.append(peer.intercept_, peer.coef_))
    with pytest.warns(js.FitWarning, match="'Intercept'$"):
        fit = js.glm(X, 0 * y, family="poisson", link="log", ridge=1)
    close(fit.coef, [-np.inf, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("model", ["ridge", "gaussian ridge", "theta given", "theta estimated"])
def test_first_and_second_derivatives(model):
    X, (y,) = overdispersed(1, n=60)

    def results(at):
        options = {
            "ridge": dict(family="poisson", ridge=20 * at[0], cov="HC1"),
            "gaussian ridge": dict(ridge=20 * at[0]),
            "theta given": dict(family="negative_binomial", theta=at[0]),
            "theta estimated": dict(family="negative_binomial", weights=at[0] ** X[:, 1]),
        }[model]
        fit = js.glm(X, y, offset=at[1] * X[:, 0] ** 2, **options)
        return fit.coef[1] + 3 * fit.se[1] + (fit.theta if "theta" in model else 0)

    at, both = (
        np.array([1.5, 0.1]),
        jax.jit(lambda at: jax.jacfwd(lambda at: (jax.grad(results)(at),) * 2, has_aux=True)(at)),
    )
    hessian, gradient = both(at)
    close(gradient, central_difference(results, at), 1e-5)
    close(hessian, central_difference(lambda at: both(at)[1], at), 1e-5)


def test_a_search_that_runs_off_to_the_poisson_limit_is_on_the_boundary():
    # These counts start a search for a hidden maximum, and have none. Each order of them rounds differently.
    counts, group = np.array([4, 17, 0, 17, 8, 11]), np.arange(6) % 2
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(6), (100, 1)), axis=1)
    with quietly():
        fit = js.glm(group[orders][..., None], counts[orders], family="negative_binomial")
    assert np.isinf(fit.theta).all() and (fit.status == js.Status.BOUNDARY).all()
