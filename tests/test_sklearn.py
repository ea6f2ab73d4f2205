import numpy as np
import pytest
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import close, quietly, same_fit

import jaxstat as js
import jaxstat.sklearn as wrappers

ESTIMATORS = [getattr(wrappers, name)() for name in wrappers.__all__] + [wrappers.GLMRegressor(family="poisson")]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_scikit_learns_checks(estimator):
    with quietly():
        check_estimator(estimator, on_skip=None)


def test_a_pipeline_is_tuned_and_exposes_the_fit():
    survey = js.datasets.election()
    X, y = survey[["self_lr", "age", "income"]], survey.vote.map({0: "Clinton", 1: "Dole"})
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), wrappers.LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__ridge": [0, 1e4]}, scoring="neg_log_loss").fit(X, y)
    fit, plain = search.best_estimator_[-1].fit_, js.glm("vote ~ self_lr + age + income", survey, family="binomial")
    assert fit.names == plain.names and set(search.predict(X)) == {"Clinton", "Dole"}
    close(fit.pvalue[1:], plain.pvalue[1:], 1e-6)
    close(search.predict_proba(X)[:, 1], plain.fitted)


def test_weighted_regressions_agree_with_scikit_learns_own():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(200, 3)), rng.gamma(3, size=200), rng.uniform(0.5, 2, 200)
    pairs = [
        (wrappers.LinearRegression(fit_intercept=False), linear_model.LinearRegression(fit_intercept=False)),
        (wrappers.QuantileRegressor(quantile=0.3), linear_model.QuantileRegressor(quantile=0.3, alpha=0)),
        (wrappers.GLMRegressor(family="gamma", link="log"), linear_model.GammaRegressor(alpha=0, tol=1e-10)),
    ]
    for ours, theirs in pairs:
        close(ours.fit(X, y, weights).predict(X), theirs.fit(X, y, weights).predict(X), 1e-5, 1e-7)


def test_separated_classes_get_firths_fit_and_a_warning():
    X, y = np.arange(8.0)[:, None], np.arange(8) > 3
    with pytest.warns(js.FitWarning) as caught:
        model = wrappers.LogisticRegression().fit(X, y)
    assert "Firth's penalty is used" in str(caught[-1].message) and (model.predict(X) == y).all()
    same_fit(model.fit_, js.glm(X, y, family="binomial", firth=True))
