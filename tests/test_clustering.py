import numpy as np
import pandas as pd
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from support import close, quietly

import jaxstat as js


def blobs(n, k=5, seed=0, apart=2.0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 3)) + apart * rng.normal(size=(k, 3))[np.arange(n) % k]


@pytest.mark.parametrize(
    ("n", "steps", "tol"), [(200, 1, 0), (200, 300, 0), (60_000, 7, 0), (60_000, 300, 0), (3000, 300, 1e-3)]
)
def test_the_steps_are_scikit_learns(n, steps, tol):
    X = blobs(n)
    theirs = KMeans(8, init=X[:8], n_init=1, max_iter=steps, tol=tol).fit(X)
    with quietly():
        ours = js.kmeans(X + 1e6, 8, init=X[:8] + 1e6, max_iter=steps, tol=tol)
    assert (ours.labels == theirs.labels_).all() and ours.n_iter == theirs.n_iter_
    close(ours.centers - 1e6, theirs.cluster_centers_, atol=1e-8)
    close(ours.inertia, theirs.inertia_)


@pytest.mark.parametrize("seed", range(12))
def test_it_ends_at_a_fixed_point_with_no_empty_cluster(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(3, size=(60, 2)) if seed % 2 else blobs(60, seed=seed)
    k = len(np.unique(X, axis=0)) if seed % 4 == 1 else 6
    fit = js.kmeans(X, k, seed=seed) if seed % 3 else js.kmeans(X, k, init=np.full((k, X.shape[1]), 50.0))
    distances = cdist(X, fit.centers, "sqeuclidean")
    assert fit.sizes.min() > 0 and (fit.predict(X) == distances.argmin(1)).all()
    close(distances[np.arange(60), fit.labels], distances.min(1))
    close(fit.centers, pd.DataFrame(X).groupby(fit.labels).mean())
    close(fit.inertia, distances.min(1).sum())


def test_starts_frames_and_refusals():
    d = pd.DataFrame(blobs(500, 10, apart=30), columns=list("abc"))
    fit = js.kmeans(d, 10)
    assert (fit.sizes == 50).all() and (js.kmeans(d, 10, seed=fit.seed).labels == fit.labels).all()
    assert (fit.predict(d[list("cab")]) == fit.labels).all() and "Inertia" in str(fit)
    assert (js.kmeans(d, 10, init=np.arange(500) % 10).labels == np.arange(500) % 10).all()
    close(js.kmeans(np.stack([d, 2 * d]), 10, seed=0).inertia, [fit.inertia, 4 * fit.inertia])
    for call, message in [
        (lambda: js.kmeans(np.arange(50) % 3, 4), "3 distinct rows"),
        (lambda: js.kmeans(d.assign(e=np.nan), 2), "'e' is missing"),
        (lambda: js.hclust(d.assign(e="text")), "'e' must be numeric"),
        (lambda: js.hclust(d, linkage="ward", metric="cosine"), "Euclidean"),
        (lambda: js.hclust(np.ones((3, 3)), metric="precomputed"), "diagonal"),
        (lambda: js.hclust(np.triu(np.ones((3, 3)), 1), metric="precomputed"), "not symmetric"),
        (lambda: js.hclust(np.zeros((2_000_000, 1))), "GiB"),
    ]:
        with pytest.raises(js.DataError, match=message):
            call()


@pytest.mark.parametrize(
    ("linkage", "metric"), [("ward", "euclidean"), ("average", "manhattan"), ("centroid", "euclidean")]
)
def test_a_cut_undoes_the_last_merges(linkage, metric):
    X = blobs(40)
    tree = js.hclust(X, linkage=linkage, metric=metric)
    close(tree.merges, hierarchy.linkage(pdist(X, metric.replace("manhattan", "cityblock")), linkage))
    groups = {i: [i] for i in range(40)}
    for i, (first, second) in enumerate(tree.merges[:, :2]):
        groups[40 + i] = groups.pop(first) + groups.pop(second)
        labels = tree.cut(39 - i)
        assert sorted(map(sorted, groups.values())) == [list(np.flatnonzero(labels == k)) for k in range(39 - i)]


@pytest.mark.parametrize(("gap", "dtype"), [(1e10, "float64"), (1e5, "float32")])
def test_clusters_are_told_apart_beside_others_that_are_far_off(gap, dtype):
    labels = np.arange(400) % 4
    X = np.random.default_rng(0).normal(size=(400, 2)) + (12 * (labels % 2) + gap * (labels // 2))[:, None]
    fit = js.kmeans(X, 4, seed=0, dtype=dtype)
    assert pd.crosstab(fit.labels, labels).to_numpy().max(1).tolist() == [100] * 4
    np.testing.assert_array_equal(fit.predict(X), fit.labels)


def test_a_gross_outlier_leaves_the_other_centres_exact():
    X = np.r_[blobs(300, 2, apart=8), [[1e20, 0, 0]]]
    fit = js.kmeans(X, 3, init=X[:3])
    close(fit.centers, [X[fit.labels == k].mean(0) for k in range(3)])
    np.testing.assert_array_equal(fit.predict(X), fit.labels)


def test_rows_that_differ_by_rounding_are_not_distinct():
    with pytest.raises(js.DataError, match="3 distinct rows"):
        js.kmeans([0.3, 0.1 + 0.2, 1, 1, 5, 5], 4, seed=0)


def test_precomputed_distances_may_round_below_zero():
    unit = blobs(40) / np.linalg.norm(blobs(40), axis=1, keepdims=True)
    close(js.hclust(1 - unit @ unit.T, metric="precomputed").heights, js.hclust(unit, metric="cosine").heights)


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "seuclidean"])
def test_a_wide_table_has_scipys_tree(metric):
    X = np.random.default_rng(0).normal(size=(333, 170))
    assert np.array_equal(js.hclust(X, metric=metric).merges, hierarchy.linkage(X, "complete", metric))
