"""Figures, from a result to PNG bytes, beside the same panels drawn directly."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import statsmodels.api as sm
from scipy.cluster import hierarchy

import jaxstat as js
from benchmarks.sweep.cases import beside, case
from benchmarks.sweep.regression import ols

matplotlib.use("agg")


def rendered(drawn):
    figure = drawn.figure
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)
    return len(figure.axes)


@case("small", "tall")
def plot_diagnostics(d):
    y = d.response("gaussian")
    fit, other = js.lm(d.X, y), ols(y, d.Z)

    def peer():
        figure, axes = plt.subplots(1, 3, figsize=(10.8, 2.9), layout="constrained")
        residual = other.get_influence().resid_studentized_internal
        axes[0].hist(residual, 40)
        sm.qqplot(residual, line="45", ax=axes[1])
        axes[2].scatter(other.fittedvalues, residual, s=5)
        return rendered(figure)

    return beside(lambda: rendered(js.plot.diagnostics(fit, which=["histogram", "qq", "fitted"])), statsmodels=peer)


@case("small", "tall")
def plot_response_curve(d):
    y = d.response("gaussian")
    fit, other = js.lm(d.X, y), ols(y, d.Z)

    def peer():
        ax = plt.subplots(figsize=(6, 4), layout="constrained")[1]
        rows = np.tile(np.median(d.Z, 0), (200, 1))
        rows[:, 1] = np.linspace(d.X[:, 0].min(), d.X[:, 0].max(), 200)
        band = other.get_prediction(rows)
        ax.scatter(d.X[:, 0], y, s=5)
        ax.fill_between(rows[:, 1], *band.conf_int().T)
        ax.plot(rows[:, 1], band.predicted_mean)
        ax.set(xlabel="x0", ylabel="y", title="95% pointwise limits for the mean")
        return rendered(ax)

    return beside(lambda: rendered(js.plot.response_curve(fit)), statsmodels=peer)


@case("small")
def plot_dendrogram(d):
    tree = js.hclust(d.X)

    def peer():
        ax = plt.subplots(figsize=(8, 4), layout="constrained")[1]
        hierarchy.dendrogram(tree.merges, 60, "lastp", ax=ax)
        return rendered(ax)

    return beside(lambda: rendered(js.plot.dendrogram(tree)), SciPy=peer)
