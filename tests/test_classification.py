import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import central_difference, close

import jaxstat as js

PRIORS, COSTS = np.array([0.2, 0.5, 0.3]), np.array([[0, 1, 4], [2, 0, 1], [1, 3, 0]])


def data(n=45, members=(), seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permuted(np.broadcast_to(np.arange(n) % 3, (*members, n)), axis=-1)
    return rng.normal(size=(*members, n, 3)) * (1 + labels[..., None] / 2) + labels[..., None] * [1, 0.5, 0], labels


@pytest.mark.parametrize("n", [45, 90_000])
@pytest.mark.parametrize("method", [js.lda, js.qda])
def test_posteriors_are_those_of_normal_densities(method, n):
    X, labels = data(n)
    parts = [X[labels == k] for k in range(3)]
    covs = [np.cov(part.T) for part in parts]
    covs = [np.mean(covs, 0)] * 3 if method is js.lda else covs
    densities = [stats.multivariate_normal(part.mean(0), cov).logpdf for part, cov in zip(parts, covs, strict=True)]
    known = js.bayes_rule(densities, priors=PRIORS, costs=COSTS)
    joint = PRIORS * np.exp([density(X) for density in densities]).T
    moved = X * [1e-5, 1, 1e5] + [0, 1e6, 0]
    fit = method(moved, labels, priors=PRIORS, costs=COSTS)
    for posterior in (fit.posterior(), fit.posterior(moved), known.posterior(X)):
        close(posterior, joint / joint.sum(1, keepdims=True), 1e-6)
    assert (fit.predict(moved) == (joint @ COSTS).argmin(1)).all() and (known.predict(X) == fit.predict()).all()


@pytest.mark.parametrize("method", [js.lda, js.qda])
def test_leaving_one_out_equals_refits(method):
    X, labels = data(24)
    fit = method(X, labels, costs=COSTS)
    refits = [method(np.delete(X, i, 0), np.delete(labels, i), priors=fit.priors, costs=COSTS) for i in range(24)]
    close(fit._posterior(None, True), [refit.posterior(X[i])[0] for i, refit in enumerate(refits)])
    called = np.array([refit.predict(X[i])[0] for i, refit in enumerate(refits)])
    close(fit.confusion("loo"), pd.crosstab(labels, called))
    close([fit.error_rate("loo"), fit.expected_cost("loo")], [(called != labels).mean(), COSTS[labels, called].mean()])


def test_fishers_functions():
    X, labels = data()
    fit, theirs = js.lda(X, labels), LinearDiscriminantAnalysis().fit(X, labels)
    close(fit.discriminants.T @ fit.cov @ fit.discriminants, np.eye(2))
    close(np.abs(np.corrcoef(fit.transform().T, theirs.transform(X).T).diagonal(2)), 1)
    close(fit.proportion, theirs.explained_variance_ratio_)
    close(np.sum(np.diff(fit.transform(fit.means), axis=0) ** 2, 1), fit.mahalanobis.diagonal(1))


def test_labels_frames_and_missing_values():
    X, labels = data()
    d = pd.DataFrame(X, columns=list("abc")).assign(kind=np.array(["oak", "ash", "elm"])[labels])
    d.loc[0, "a"] = d.loc[1, "kind"] = np.nan
    fit = js.qda("kind ~ a + b + c", d, priors=dict(oak=0.2, ash=0.5, elm=0.3))
    plain = js.qda(X[2:], labels[2:], priors=PRIORS)
    assert list(fit.classes) == ["ash", "elm", "oak"] and fit.n_missing == 2 and "leave-one-out" in str(fit)
    close(pickle.loads(pickle.dumps(fit)).posterior(d[list("cba")])[2:], plain.posterior()[:, [1, 2, 0]])
    assert (
        fit.predict(d)[0] is None
        and fit.predict(d)[1] in fit.classes
        and fit.error_rate() == pytest.approx(plain.error_rate())
    )
    for call, message in [
        (lambda: js.lda("a ~ b", d), "is it a measurement"),
        (lambda: js.lda("kind ~ a + word", d.assign(word=d.kind)), "'word' holds text"),
        (lambda: js.lda("kind ~ a + b + I(a - b)", d), r"'I\(a - b\)' is collinear"),
        (
            lambda: js.qda("kind ~ a + b", d.assign(b=d.b.where(d.kind != "elm", 0.1))),
            "class 'elm' is singular: 'b' is constant",
        ),
        (lambda: js.lda("kind ~ a + b", d.assign(b=d.b.where(d.index != 5, np.inf))), "'b' is infinite in row 5"),
        (lambda: js.lda("kind ~ a", d, priors=[0.5, 0.5]), "priors has shape"),
        (lambda: js.lda("kind ~ a", d, costs=np.eye(2)), "costs has shape"),
    ]:
        with pytest.raises(js.DataError, match=message):
            call()


@pytest.mark.parametrize("method", [js.lda, js.qda])
def test_batches_jit_and_gradients(method):
    X, labels = data(21, (3,))
    X[1, 0, 0] = np.nan

    def summary(X, labels):
        fit = method(X, labels, classes=[0, 1, 2])
        return fit.posterior(X[..., 1:3, :])[..., 0].sum(-1), fit.error_rate("loo")

    singles = np.array([summary(*member) for member in zip(X, labels, strict=True)]).T
    close(summary(X, labels), singles)
    (values, errors), gradients = jax.jit(jax.vmap(jax.value_and_grad(summary, has_aux=True)))(X, labels)
    close([values, errors], singles)
    close(gradients[2], central_difference(lambda X: summary(X, labels[2])[0], X[2]), 1e-5, 1e-8)
    assert np.isfinite(gradients).all()
    X[0, :, 2] = 1
    with pytest.warns(js.FitWarning, match="1 INVALID"):
        close(summary(X, labels)[1], [np.nan, *singles[1, 1:]])


def test_the_actual_error_of_the_best_rule_is_the_optimum():
    means, priors = np.array([[0.0, 0], [1, 2]]), [0.7, 0.3]
    rule = js.bayes_rule([lambda x, m=m: -jnp.sum((x - m) ** 2) / 2 for m in means], priors=priors)
    optimum = js.optimum_error_rate(*means, np.eye(2), priors=priors)
    close(js.optimum_error_rate(*means, np.eye(2)), stats.norm.cdf(-np.sqrt(5) / 2))
    for samplers in (
        [lambda key, n, m=m: m + jax.random.normal(key, (n, 2)) for m in means],
        [lambda key, m=m: m + jax.random.normal(key, (2,)) for m in means],
        [stats.multivariate_normal(m) for m in means],
    ):
        found = rule.misclassification(samplers, 1)
        assert abs(found.error_rate - optimum) < 3 * found.se and found.expected_cost == found.error_rate
    close(found.confusion.sum(1), 1)
    assert "Error rate" in str(found) and "prior" in str(rule)


def test_a_binomial_fit_as_a_rule():
    X, labels = data(60)
    d = pd.DataFrame(dict(x=X[:, 0], sick=np.where(labels == 2, "yes", "no")))
    fit = js.glm("sick ~ x", d, family="binomial")
    rule = js.classifier(fit, costs=[[0, 1], [4, 0]])
    assert (rule.predict(d) == np.where(fit.fitted > 0.2, "yes", "no")).all()
    close(rule.confusion(), pd.crosstab(d.sick, rule.predict()))
    chances = [js.glm("sick ~ x", d.drop(i), family="binomial").predict(d[i : i + 1])[0] for i in range(60)]
    close(rule.confusion("loo"), pd.crosstab(d.sick, np.array(chances) > 0.2))
    grouped = js.glm([0.0, 1, 2], [1, 5, 8], family="binomial", trials=10)
    close(js.classifier(grouped).confusion(), [[14, 2], [6, 8]])


def test_a_class_that_is_far_off_leaves_the_others_alone():
    X, labels = data(150)
    near, far = (js.lda(X + gap * (labels == 2)[:, None], labels) for gap in (100, 1e9))
    np.testing.assert_allclose(far.posterior(), near.posterior(), atol=1e-5)
    np.testing.assert_array_equal(far.confusion("loo"), near.confusion("loo"))


def test_known_densities_read_rows_as_rows():
    by_row = js.bayes_rule([lambda x, m=m: stats.norm.logpdf(x[0], m) + stats.norm.logpdf(x[1], m) for m in (0, 3)])
    whole = js.bayes_rule([stats.multivariate_normal([m, m]).logpdf for m in (0, 3)])
    for rule in (by_row, whole):
        close(rule.posterior([[0, 0], [3, 3]])[:, 0], 1 / (1 + np.exp([-9, 9])))
        assert rule.predict([[3, 3]]).tolist() == [1]
        with pytest.raises(js.DataError, match="one row, or rows of one variable"):
            rule.posterior([3, 0])


def test_priors_and_costs_are_not_guessed_into_an_order():
    X, codes = data()
    labels = np.array(list("abc"))[codes]
    with pytest.raises(js.DataError, match="in that order"):
        js.lda(X, labels, classes=list("cba"), priors=PRIORS)
    with pytest.raises(js.DataError, match="label its rows"):
        js.lda(X, labels, costs=pd.DataFrame(COSTS, columns=list("cba")))
    close(js.lda(X, labels, costs=pd.DataFrame(COSTS, list("cba"), list("cba"))).costs, COSTS[::-1, ::-1])


def test_large_labels_come_back_whole():
    X, labels = data()
    fit, new = js.lda(X, labels + 2**60), np.r_[X[:3], [[np.nan] * 3]]
    assert fit.predict(new).tolist() == [*fit.predict(X[:3]).tolist(), None]
    with pytest.raises(js.DataError, match="very large numbers"):
        jax.jit(fit.predict)(X)


def test_a_sampler_may_have_a_default_count():
    rule = js.bayes_rule([stats.multivariate_normal([m, 0]).logpdf for m in (-1, 1)])
    samplers = [lambda key, n=3, m=m: jax.random.normal(key, (n, 2)) + jnp.array([m, 0]) for m in (-1, 1)]
    actual = rule.misclassification(samplers, 0, size=20_000)
    assert abs(actual.error_rate - stats.norm.cdf(-1)) < 4 * actual.se
