import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import close

import jaxstat as js

ODD = "cost $x^{$"


@pytest.fixture
def d():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({ODD: rng.normal(size=60), "g": ["$\\a$", "_b", "c"] * 20, "z": rng.normal(size=60)})
    d["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=60), "D")
    return d.assign(y=d[ODD] + rng.normal(size=60), _u=rng.normal(size=60))


def texts(drawn):
    """Drawing fails if a name is read as mathematics."""
    figure = getattr(drawn, "figure", drawn)
    figure.savefig(io.BytesIO())
    return {text.get_text() for text in figure.findobj(plt.Text)}


def test_names_stay_text(d):
    formula = f"y ~ `{ODD}` + g + z + when"
    fit, search = js.lm(formula, d), js.stepwise(formula, d)
    for drawn in (
        js.plot.diagnostics(fit),
        js.plot.coefficients(fit),
        js.plot.region(fit),
        js.plot.response_curve(fit),
        js.plot.bootstrap(js.bootstrap(fit, 50, seed=0)),
        js.plot.bootstrap(js.bootstrap(search, 20, seed=0)),
        js.plot.subsets(js.best_subsets(formula, d)),
    ):
        assert any(ODD in text for text in texts(drawn))
    assert {"$\\a$", "_b"} <= texts(js.plot.response_curve(fit, "g"))
    assert {ODD, "_u"} <= texts(js.plot.coefficients(js.mlm(f"`{ODD}` + _u ~ z", d)))


def test_what_is_drawn_is_the_results_own(d):
    fit, (_, axes) = js.lm("y ~ z + when + g", d), plt.subplots(1, 4)
    assert js.plot.region(fit, ["z", "when"], level=0.8, ax=axes[0]) is axes[0]
    region, outline = fit.region(["z", "when"], 0.8), axes[0].lines[0].get_xydata()
    inside, outside = (region.contains(region.center + (outline - region.center) * c) for c in (0.999, 1.001))
    assert inside.all() and not outside.any()
    js.plot.response_curve(fit, "when", at=dict(z=2, g="c"), ax=axes[1])
    close(axes[1].lines[0].get_ydata()[0], fit.predict(dict(z=[2], g=["c"], when=[d.when.min()]))[0])
    js.plot.subsets(js.best_subsets("y ~ z + when + g", d), ax=axes[2])
    points = axes[2].collections[0].get_offsets()
    assert len(points) == 8 and tuple(points[-1]) == pytest.approx((5, 5))
    js.plot.diagnostics(fit, which="qq", ax=axes[3])
    close(axes[3].collections[0].get_offsets()[:, 1], np.sort(fit.residuals("standardized")))


def test_many_rows_are_counted_in_cells():
    X = np.random.default_rng(0).normal(size=(50_000, 2))
    figure = js.plot.diagnostics(js.lm(X[:, 0], X[:, 1]))
    assert figure.axes[2].collections[0].get_array().sum() == len(X)
    assert len(figure.axes[1].collections[0].get_offsets()) < 2000
    with pytest.raises(js.DataError, match="take a member"):
        js.plot.diagnostics(js.lm(X[:50, 0], X[:50].T))


def test_multivariate_plots(d):
    numbers, rule = d[[ODD, "z", "y"]].set_index(d.g), js.lda(f"g ~ `{ODD}` + z + y", d)
    pca, (_, axes) = js.pca(numbers), plt.subplots(1, 2)
    close(js.plot.scree(pca, ax=axes[0]).lines[0].get_ydata(), pca.variances)
    close(js.plot.biplot(pca, ax=axes[1]).collections[0].get_offsets(), pca.scores[:, :2])
    assert ODD in texts(axes[1]) and "$\\a$" in texts(js.plot.dendrogram(js.hclust(numbers), 3))
    drawn = js.plot.decision_regions(rule, at=dict(y=1))
    corner = {ODD: [d[ODD].min()], "z": [d.z.min()], "y": [1]}
    assert rule.classes[drawn.collections[0].get_array()[0, 0]] == rule.predict(corner)[0] and "_b" in texts(drawn)
    assert "z" in texts(js.plot.decision_regions(js.classifier(js.glm("I(y > 0) ~ z + _u + g", d, family="binomial"))))


def test_terms_follow_the_variables_on_the_axes():
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    frame = {"y": labels, "a": rng.normal(3 * labels), "b": rng.normal(3 * labels)}
    rule = js.qda("y ~ a + b + I(a**2)", frame)
    across, up = np.meshgrid(*(np.linspace(frame[name].min(), frame[name].max(), 240) for name in "ab"))
    drawn = js.plot.decision_regions(rule).collections[0].get_array()
    np.testing.assert_array_equal(drawn.ravel(), rule.predict({"a": across.ravel(), "b": up.ravel()}))
