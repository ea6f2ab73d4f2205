import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats
from support import FAMILIES, LINKS, TEXTBOOK_LOGLIK, close, sample, with_ones

import jaxstat as js
from jaxstat.families import get_family


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_covariance_is_the_inverse_autodiff_hessian(family, link):
    X, y = sample(family, link, n=400)
    fit = js.glm("y ~ a + b", dict(y=y, a=X[:, 0], b=X[:, 1]), family=family, link=link)

    def loglik(coef):
        return TEXTBOOK_LOGLIK[family.removeprefix("quasi")](y, LINKS[link][0](with_ones(X) @ coef)).sum()

    score, hessian = jax.jit(lambda coef: (jax.grad(loglik)(coef), jax.hessian(loglik)(coef)))(fit.coef)
    assert fit.status == js.Status.OK
    close(np.linalg.solve(hessian, score), 0, atol=1e-11)
    close(fit.cov, np.linalg.inv(-hessian) * fit.dispersion, rtol=1e-6, atol=1e-13)


EXACT = {
    ("logit", 1): lambda e: -mp.log1p(mp.exp(-e)),
    ("logit", 0): lambda e: -mp.log1p(mp.exp(e)),
    ("probit", 1): lambda e: mp.log(mp.ncdf(e)) if e < 0 else mp.log1p(-mp.ncdf(-e)),
    ("probit", 0): lambda e: mp.log(mp.ncdf(-e)) if e > 0 else mp.log1p(-mp.ncdf(e)),
    ("cloglog", 1): lambda e: mp.log(-mp.expm1(-mp.exp(e))) if e < 0 else mp.log1p(-mp.exp(-mp.exp(e))),
    ("cloglog", 0): lambda e: -mp.exp(e),
}


@pytest.mark.parametrize(("link", "y"), EXACT)
def test_binomial_derivatives_are_right_in_the_tails(link, y):
    points = np.array([0, 1e-9, 0.3, 2.2, 2.4, 5, 7, 11.9, 12.1, 20, 26.6, 36, 40, 300])
    points = np.r_[points, -points, [-1e4, 1e4] if link == "probit" else []]
    points = points[points <= 7] if (link, y) == ("cloglog", 1) else points
    value, (score,), ((bend,),) = get_family("binomial", link).terms(points, np.full(len(points), float(y)))
    with mp.workdps(200):
        exact = np.array([[float(d) for d in mp.diffs(EXACT[link, y], mp.mpf(e), 2)] for e in points])
    close(np.c_[value, score, -bend], exact, rtol=2e-10, atol=1e-300)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binomial_derivatives_stay_finite(link):
    eta = jnp.array([-1e5, -800.0, -40, 0, 40, 800, 1e5])
    for y in (0.0, 0.5, 1.0):
        assert np.isfinite(get_family("binomial", link).derivatives(eta, jnp.full(7, y), 3)).all()


def test_log_likelihoods_are_scipys():
    rng = np.random.default_rng(1)
    x, w, trials = rng.normal(size=60), rng.integers(1, 4, 60), rng.integers(1, 80, 60)
    d = dict(x=x, w=w, m=trials, k=rng.binomial(trials, 0.4), c=rng.poisson(np.exp(2 + x)), g=rng.gamma(4, 1, 60))
    fit = js.glm("k ~ x", d, family="binomial", trials="m", weights="w")
    close(fit.loglik, w @ stats.binom.logpmf(d["k"], trials, fit.fitted), 1e-12)
    fit = js.glm("I(k / m) ~ x", d, family="binomial", weights="m")
    close(fit.loglik, stats.binom.logpmf(d["k"], trials, fit.fitted).sum(), 1e-12)
    fit = js.glm("c ~ x", d, family="poisson", weights="w")
    close(fit.loglik, w @ stats.poisson.logpmf(d["c"], fit.fitted), 1e-12)
    fit = js.glm("g ~ x", d, family="gamma", weights="w")
    shape = w / (fit.deviance / 60)
    close(fit.loglik, stats.gamma.logpdf(d["g"], shape, scale=fit.fitted / shape).sum(), 1e-12)
    fit = js.lm("g ~ x", d, weights="w")
    close(fit.loglik, stats.norm.logpdf(d["g"], fit.fitted, fit.sigma_mle / np.sqrt(w)).sum(), 1e-12)
    assert np.isnan(js.glm("c ~ x", d, family="quasipoisson").aic)


def test_huge_counts_keep_their_digits():
    y = 1e13 + np.array([-2e6, 1e6, 4e6, -3e6])
    fit = js.glm("y ~ 1", dict(y=y), family="poisson")
    with mp.workdps(50):
        counts, mean = [mp.mpf(k) for k in y], mp.mpf(1e13)
        close(fit.loglik, float(sum(k * mp.log(mean) - mean - mp.loggamma(k + 1) for k in counts)), 1e-8)
        close(fit.deviance, float(2 * sum(k * mp.log(k / mean) for k in counts)), 1e-7)
