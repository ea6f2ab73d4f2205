"""Single regressions, and what follows them. A case that follows a fit includes the fit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats
from sklearn import linear_model
from sklearn.metrics import confusion_matrix
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.outliers_influence import variance_inflation_factor

import jaxstat as js
from benchmarks import peers
from benchmarks.sweep.cases import beside, case
from benchmarks.workloads import answer, glm
from jaxstat.sklearn import LogisticRegression

ARRAYS = ("small", "tall", "wide")
FRAMES = (*ARRAYS, "factor")


def theirs(fit):
    return np.asarray(fit.params), np.asarray(fit.bse)


def logit(y, Z, **options):
    return sm.Logit(y, Z, check_rank=False).fit(disp=0, **options)


def ols(y, Z, **options):
    return sm.OLS(y, Z, hasconst=True).fit(**options)


def coefficients(model, X, y):
    return np.append(model.fit(X, y).intercept_, model.coef_)


@case(*ARRAYS)
def lm(d):
    y = d.response("gaussian")
    return beside(
        lambda: answer(js.lm(d.X, y)),
        statsmodels=lambda: theirs(ols(y, d.Z)),
        sklearn=peers.sklearn("gaussian", d.X, y),
    )


@case(*FRAMES)
def lm_formula(d):
    arguments = (f"y ~ {d.terms}", d.frame("gaussian"))
    return beside(lambda: answer(js.lm(*arguments)), statsmodels=lambda: theirs(smf.ols(*arguments).fit()))


@case(*FRAMES)
def glm_formula(d):
    arguments = (f"y ~ {d.terms}", d.frame("poisson"))
    return beside(
        partial(glm, "poisson", *arguments),
        statsmodels=lambda: theirs(smf.poisson(*arguments, check_rank=False).fit(disp=0)),
    )


@case("small", "tall")
def splines(d):
    arguments = ("y ~ bs(v0, df=6) + g * v1 + I(v2 ** 2) + center(v3)", d.frame("gaussian"))
    return beside(lambda: js.lm(*arguments).fitted, statsmodels=lambda: smf.ols(*arguments).fit().fittedvalues)


@case(*ARRAYS)
def logistic(d):
    y = d.response("binomial")
    return beside(
        partial(glm, "binomial", d.X, y),
        statsmodels=lambda: theirs(logit(y, d.Z)),
        sklearn=peers.sklearn("binomial", d.X, y),
    )


@case(*ARRAYS)
def probit(d):
    y = d.response("binomial")
    return beside(
        partial(glm, "binomial", d.X, y, link="probit"),
        statsmodels=lambda: theirs(sm.Probit(y, d.Z, check_rank=False).fit(disp=0)),
    )


@case(*ARRAYS)
def gamma(d):
    y, model = d.response("gamma"), linear_model.GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-8)
    return beside(
        partial(glm, "gamma", d.X, y, link="log", cov="expected"),
        statsmodels=lambda: theirs(sm.GLM(y, d.Z, sm.families.Gamma(sm.families.links.Log())).fit()),
        sklearn=partial(coefficients, model, d.X, y),
    )


@case(*ARRAYS)
def negative_binomial(d):
    y, poisson = d.response("negative_binomial"), partial(sm.Poisson, check_rank=False)

    def peer():
        start = np.append(poisson(y, d.Z).fit(disp=0).params, 0.5)
        fit = sm.NegativeBinomialP(y, d.Z, check_rank=False).fit(start, "bfgs", 500, disp=0)
        return fit.params[:-1], fit.bse[:-1]

    return beside(partial(glm, "negative_binomial", d.X, y), statsmodels=peer)


@case(*ARRAYS)
def ridge(d):
    y, model = d.response("binomial"), linear_model.LogisticRegression(alpha=5, solver="newton-cholesky", tol=1e-8)
    return beside(partial(glm, "binomial", d.X, y, ridge=5), sklearn=partial(coefficients, model, d.X, y))


@case(*ARRAYS)
def firth(d):
    y = d.response("binomial")

    def modified_scoring():
        coef, step = np.zeros(d.p + 1), np.inf
        while np.abs(step).max() > 1e-7:
            mean = special.expit(d.Z @ coef)
            weighted = d.Z * np.sqrt(mean * (1 - mean))[:, None]
            cov = np.linalg.inv(weighted.T @ weighted)
            coef += (step := cov @ (d.Z.T @ (y - mean + np.vecdot(weighted @ cov, weighted) * (0.5 - mean))))
        return coef, np.sqrt(np.diag(cov))

    return beside(partial(glm, "binomial", d.X, y, firth=True), NumPy=modified_scoring)


@case("small", "tall", "wide")
def aliased(d):
    X, y = np.c_[d.X, d.X[:, 0] - d.X[:, 1]], d.response("gaussian")
    Z = peers.with_ones(X)
    return beside(
        lambda: js.lm(X, y).fitted,
        statsmodels=lambda: ols(y, Z).fittedvalues,
        sklearn=lambda: linear_model.LinearRegression().fit(X, y).predict(X),
    )


@case("small", "tall", "factor")
def separated(d):
    frame = d.frame("poisson")
    frame.loc[d.codes == 1, "y"] = 0
    arguments = (f"y ~ {d.terms}", frame)
    return beside(
        lambda: js.glm(*arguments, family="poisson").deviance,
        statsmodels=lambda: smf.glm(*arguments, family=sm.families.Poisson()).fit().deviance,
    )


@case(*ARRAYS)
def robust(d):
    y = d.response("gaussian")
    return beside(lambda: answer(js.lm(d.X, y, cov="HC3")), statsmodels=lambda: theirs(ols(y, d.Z, cov_type="HC3")))


@case(*ARRAYS)
def clustered(d):
    y, options = d.response("binomial"), {"cov_type": "cluster", "cov_kwds": {"groups": d.clusters}}
    return beside(
        partial(glm, "binomial", d.X, y, cluster=d.clusters, cov="HC1"),
        statsmodels=lambda: theirs(logit(y, d.Z, **options)),
    )


@case(*ARRAYS)
def summary(d):
    y = d.response("binomial")
    return beside(
        lambda: str(fit := js.glm(d.X, y, family="binomial")) and fit.aic,
        statsmodels=lambda: str((fit := logit(y, d.Z)).summary()) and fit.aic,
    )


@case("small", "tall", "factor")
def predictions(d):
    arguments = (f"y ~ {d.terms}", d.frame("gaussian"))
    fit, other = js.lm(*arguments), smf.ols(*arguments).fit()
    return beside(
        partial(fit.interval, arguments[1], "observation"),
        statsmodels=lambda: other.get_prediction(arguments[1]).conf_int(obs=True),
    )


@case(*ARRAYS)
def predict(d):
    y = d.response("binomial")
    fit, other = js.glm(d.X, y, family="binomial"), logit(y, d.Z)
    return beside(partial(fit.predict, d.X), statsmodels=partial(other.predict, d.Z))


@case(*ARRAYS)
def diagnostics(d):
    y = d.response("gaussian")
    return beside(
        lambda: js.lm(d.X, y).cooks_distance, statsmodels=lambda: ols(y, d.Z).get_influence().cooks_distance[0]
    )


@case("small", "tall", wide=(6100, 80))
def vif(d):
    y = d.response("gaussian")
    return beside(
        lambda: js.lm(d.X, y).vif,
        statsmodels=lambda: np.array([variance_inflation_factor(d.Z, j + 1) for j in range(d.p)]),
    )


@case(*ARRAYS)
def influence(d):
    y = d.response("binomial")

    def peer():
        fit = logit(y, d.Z)
        return fit.model.score_obs(fit.params) @ fit.cov_params()

    return beside(lambda: js.glm(d.X, y, family="binomial").influence(), statsmodels=peer)


@case("small", "wide")
def wald_test(d):
    y, L = d.response("gaussian"), d.rng.normal(size=(d.p // 2, d.p + 1))
    fit, other = js.lm(d.X, y), ols(y, d.Z)
    return beside(lambda: fit.test(L).pvalue, statsmodels=lambda: other.f_test(L).pvalue)


@case("small", "wide")
def contrast(d):
    y = d.response("gaussian")
    fit, other = js.lm(d.X, y), ols(y, d.Z)
    return beside(lambda: fit.contrast("x0 - 2*x1").confint(), statsmodels=lambda: other.t_test("x1 - 2*x2").conf_int())


@case("small", "wide")
def delta(d):
    y = d.response("gaussian")
    fit, other = js.lm(d.X, y), ols(y, d.Z)
    return beside(
        lambda: fit.delta(lambda b: b[1] / b[2]).se,
        statsmodels=lambda: other._get_wald_nonlinear(lambda b: b[1:2] / b[2:3]).se_vectorized(),
    )


@case("small", "wide")
def region(d):
    y = d.response("gaussian")
    fit, other = js.lm(d.X, y), ols(y, d.Z)

    def peer():
        critical = stats.f.ppf(0.95, d.p + 1, other.df_resid)
        return np.sqrt((d.p + 1) * critical * np.linalg.eigh(other.cov_params())[0])

    return beside(lambda: fit.region().half_axes, statsmodels=peer)


@case(*ARRAYS)
def sklearn_logistic(d):
    y, ours = d.response("binomial"), LogisticRegression()
    other = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    return beside(lambda: ours.fit(d.X, y).predict_proba(d.X), sklearn=lambda: other.fit(d.X, y).predict_proba(d.X))


@case(*ARRAYS)
def classifier(d):
    y, model = d.response("binomial"), linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    return beside(
        lambda: js.classifier(js.glm(d.X, y, family="binomial")).confusion(),
        sklearn=lambda: confusion_matrix(y, model.fit(d.X, y).predict(d.X)),
    )


@case("small", "tall", wide=(6100, 80))
def marginal_effects(d):
    y = d.response("binomial")
    return beside(
        lambda: answer(js.glm(d.X, y, family="binomial").marginal_effects()),
        statsmodels=lambda: ((found := logit(y, d.Z).get_margeff()).margeff, found.margeff_se),
    )


@case("small", tall=(20_000, 8))
def profile_limits(d):
    y = d.response("binomial")
    code = "suppressMessages(confint(glm(y ~ X, binomial)))"
    return beside(
        lambda: js.glm(d.X, y, family="binomial").confint(method="profile"), R=peers.in_r(code, d.X, y, ("MASS",))
    )


@case("small", "tall", "factor")
def anova(d):
    arguments = (f"y ~ {d.terms}", d.frame("gaussian"))
    return beside(
        lambda: js.anova(js.lm(*arguments)).stat.to_numpy(),
        statsmodels=lambda: sm.stats.anova_lm(smf.ols(*arguments).fit(), typ=2).F.to_numpy()[:-1],
    )


@case(*ARRAYS)
def compare(d):
    y, k = d.response("gaussian"), d.p // 2
    return beside(
        lambda: js.compare(js.lm(d.X[:, :k], y), js.lm(d.X, y)).stat,
        statsmodels=lambda: ols(y, d.Z).compare_f_test(ols(y, d.Z[:, : k + 1]))[0],
    )


@case("small", "tall", wide=(6100, 200))
def quantreg(d):
    y, method = d.response("gaussian"), "br" if d.n < 1000 else "fn"
    repeats = 100 if d.n < 1000 else 1
    code = f"for (i in 1:{repeats}) b <- rq.fit(cbind(1, X), y, 0.3, '{method}')$coefficients; b"
    return beside(
        lambda: [js.quantreg(d.X, y, quantile=0.3).coef for _ in range(repeats)][-1],
        R=peers.in_r(code, d.X, y, ("quantreg",)),
    )


@case(*ARRAYS)
def mlm(d):
    Y = d.response("gaussian", 4).T
    return beside(lambda: js.mlm(d.X, Y).coef, sklearn=partial(coefficients, linear_model.LinearRegression(), d.X, Y))


@case("small", "tall", wide=(6100, 80))
def mle(d):
    y = np.maximum(d.response("gaussian"), 0)

    def loglik(params, row):
        z = (row[1] - row[0] @ params[:-1]) / jnp.exp(params[-1])
        return jnp.where(row[1] > 0, -z * z / 2 - params[-1], jax.scipy.special.log_ndtr(z))

    return beside(
        lambda: answer(js.mle(loglik, np.zeros(d.p + 2), (d.Z, y))), statsmodels=peers.statsmodels_censored(d.Z, y)
    )


@case(*ARRAYS)
def own_family(d):
    y, family = d.response("poisson"), js.Family(lambda eta, y: y * eta - jnp.exp(eta))
    return beside(partial(glm, family, d.X, y), statsmodels=peers.statsmodels("poisson", d.X, y))


@case(small=(230, 1), tall=(2_000_000, 1))
def adjust(d):
    pvalues = special.ndtr(d.X[:, 0])
    return beside(partial(js.adjust, pvalues), statsmodels=lambda: multipletests(pvalues, method="fdr_bh")[1])
