"""The peers at their best: no rank checks, warm starts, and every core for a loop. Each call returns `(coef, se)`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Call, Timed


def with_ones(X: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def statsmodels_fit(
    family: str, Z: np.ndarray, y: np.ndarray, start: Any = None, cov: str = "nonrobust"
) -> tuple[np.ndarray, np.ndarray]:
    from statsmodels.discrete.discrete_model import Logit, Poisson
    from statsmodels.regression.linear_model import OLS

    if family == "gaussian":
        fit = OLS(y, Z, hasconst=True).fit(cov_type=cov)
    else:
        fit = {"binomial": Logit, "poisson": Poisson}[family](y, Z, check_rank=False).fit(start, disp=0, cov_type=cov)
    return fit.params, fit.bse


def statsmodels(family: str, X: np.ndarray, y: np.ndarray) -> Call:
    # Imports are no part of a first call.
    import statsmodels.discrete.discrete_model  # noqa: F401

    return partial(statsmodels_fit, family, with_ones(X), y)


def on_all_cores(work: Callable[..., list], size: int, *arrays: Any) -> Call:
    """`work(indices, *arrays)` in one process a core. The arrays are mapped into them once, outside the timing."""
    import tempfile

    import joblib
    import statsmodels  # noqa: F401

    folder = tempfile.TemporaryDirectory()
    joblib.dump(arrays, path := os.path.join(folder.name, "arrays"))
    mapped = joblib.load(path, mmap_mode="r")
    shares = np.array_split(np.arange(size), joblib.cpu_count())

    def call(_keep: Any = folder) -> tuple[np.ndarray, ...]:
        parts = joblib.Parallel(len(shares))(joblib.delayed(work)(share, *mapped) for share in shares)
        return tuple(map(np.array, zip(*(fit for part in parts for fit in part), strict=True)))

    return call


def _members(indices: np.ndarray, family: str, cov: str, Z: np.ndarray, Y: np.ndarray) -> list:
    Z, Y = np.asarray(Z), np.asarray(Y)
    return [statsmodels_fit(family, Z if Z.ndim == 2 else Z[i], Y[i], cov=cov) for i in indices]


def statsmodels_loop(family: str, X: np.ndarray, Y: np.ndarray, cov: str = "nonrobust") -> Call:
    return on_all_cores(_members, len(Y), family, cov, with_ones(X), Y)


def _resamples(indices: np.ndarray, Z: np.ndarray, y: np.ndarray, start: np.ndarray) -> list:
    from statsmodels.discrete.discrete_model import Logit

    Z, y, rng = np.asarray(Z), np.asarray(y), np.random.default_rng(int(indices[0]))
    draws = (rng.integers(len(y), size=len(y)) for _ in indices)
    return [(Logit(y[rows], Z[rows], check_rank=False).fit(np.array(start), disp=0).params,) for rows in draws]


def statsmodels_bootstrap(X: np.ndarray, y: np.ndarray, reps: int) -> Call:
    Z = with_ones(X)
    return on_all_cores(_resamples, reps, Z, y, statsmodels_fit("binomial", Z, y)[0])


def _simulated(indices: np.ndarray, n: int, beta: np.ndarray) -> list:
    rng, beta, fits = np.random.default_rng(int(indices[0])), np.array(beta), []
    for _ in indices:
        Z = with_ones(rng.standard_normal((n, len(beta) - 1)))
        fits.append(statsmodels_fit("binomial", Z, rng.logistic(size=n) < Z @ beta, beta))
    return fits


def statsmodels_simulation(n: int, beta: np.ndarray, reps: int) -> Call:
    return on_all_cores(_simulated, reps, n, beta)


def _groups(indices: np.ndarray, Z: np.ndarray, y: np.ndarray, labels: np.ndarray, cov: str) -> list:
    order = np.argsort(labels, kind="stable")
    rows = np.split(order, np.bincount(labels).cumsum())
    return [statsmodels_fit("poisson", np.asarray(Z[rows[i]]), np.asarray(y[rows[i]]), cov=cov) for i in indices]


def statsmodels_groups(X: np.ndarray, y: np.ndarray, labels: np.ndarray, cov: str = "nonrobust") -> Call:
    return on_all_cores(_groups, labels.max() + 1, with_ones(X), y, labels, cov)


def statsmodels_formula(formula: str, frame: Any) -> Call:
    from statsmodels.formula.api import logit

    def call() -> tuple[Any, Any]:
        fit = logit(formula, frame, check_rank=False).fit(disp=0)
        return fit.params.sort_index().to_numpy(), fit.bse.sort_index().to_numpy()

    return call


def _glmax_family(name: str) -> Any:
    import glmax

    return {"binomial": glmax.Binomial, "poisson": glmax.Poisson}[name]()


def glmax(family: str, X: np.ndarray, Y: np.ndarray, block: int | None = None) -> Call:
    """Compiled, under `vmap` for a batch or for each `block` of it, with its input already on the device."""
    import glmax
    import jax

    def one(Z: Any, y: Any) -> tuple[Any, Any]:
        fit = glmax.fit(_glmax_family(family), Z, y)
        return fit.params.beta, glmax.infer(fit).se

    def batch(Z: Any, Y: Any) -> tuple[Any, Any]:
        if block is None:
            return jax.vmap(one, (0 if Z.ndim == 3 else None, 0))(Z, Y)
        if Z.ndim == 3:
            return jax.lax.map(lambda member: one(*member), (Z, Y), batch_size=block)
        return jax.lax.map(lambda y: one(Z, y), Y, batch_size=block)

    compiled = jax.jit(one if Y.ndim == 1 else batch)
    data = jax.device_put((with_ones(X), Y.astype(float)))
    return lambda: jax.device_get(compiled(*data))


def glmax_bootstrap(X: np.ndarray, y: np.ndarray, reps: int, block: int = 10) -> Call:
    import glmax
    import jax

    family, (Z, y) = _glmax_family("binomial"), jax.device_put((with_ones(X), y))
    start = glmax.fit(family, Z, y).params

    def one(key: Any) -> Any:
        rows = jax.random.randint(key, y.shape, 0, len(y))
        return glmax.fit(family, Z[rows], y[rows], init=start).params.beta

    compiled = jax.jit(lambda key: jax.lax.map(one, jax.random.split(key, reps), batch_size=block))
    return lambda: (np.asarray(compiled(jax.random.key(0))),)


def sklearn(family: str, X: np.ndarray, y: np.ndarray) -> Call:
    from sklearn.linear_model import LinearRegression, LogisticRegression

    model = (
        LinearRegression() if family == "gaussian" else LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    )
    return lambda: (np.append(model.fit(X, y).intercept_, model.coef_), None)


def numpy_lstsq(X: np.ndarray, Y: np.ndarray) -> Call:
    Z = with_ones(X)
    return lambda: (np.linalg.lstsq(Z, Y.T)[0].T, None)


def scipy_lstsq(X: np.ndarray, Y: np.ndarray) -> Call:
    from scipy.linalg import lstsq

    Z = with_ones(X)
    return lambda: (lstsq(Z, Y.T, lapack_driver="gelsy", check_finite=False)[0].T, None)


def _overdispersed(indices: np.ndarray, Z: np.ndarray, Y: np.ndarray) -> list:
    from statsmodels.discrete.discrete_model import NegativeBinomial

    Z, Y = np.asarray(Z), np.asarray(Y)
    fits = (NegativeBinomial(Y[i], Z, check_rank=False).fit(disp=0, gtol=1e-6, maxiter=200) for i in indices)
    return [(fit.params[:-1], fit.bse[:-1]) for fit in fits]


def statsmodels_negative_binomial(X: np.ndarray, Y: np.ndarray) -> Call:
    return on_all_cores(_overdispersed, len(Y), with_ones(X), Y)


def statsmodels_censored(Z: np.ndarray, y: np.ndarray) -> Call:
    """A normal regression censored at zero. The parameters are the coefficients, then the log of the error's size."""
    from scipy.special import log_ndtr
    from statsmodels.base.model import GenericLikelihoodModel

    class Censored(GenericLikelihoodModel):
        def loglikeobs(self, params: np.ndarray) -> np.ndarray:
            z = (y - Z @ params[:-1]) / np.exp(params[-1])
            return np.where(y > 0, -z * z / 2 - params[-1], log_ndtr(z))

    def call() -> tuple[np.ndarray, np.ndarray]:
        model = Censored(y, Z, extra_params_names=["log_sd"])
        fit = model.fit(np.zeros(Z.shape[1] + 1), method="bfgs", gtol=1e-6, disp=0)
        return fit.params, fit.bse

    return call


def _additions(indices: np.ndarray, Z: np.ndarray, y: np.ndarray, G: np.ndarray, start: np.ndarray) -> list:
    design, y, fits = np.c_[Z, np.zeros(len(Z))], np.asarray(y), []
    for j in indices:
        design[:, -1] = G[j]
        fits.append(tuple(values[-1] for values in statsmodels_fit("binomial", design, y, np.append(start, 0))))
    return fits


def statsmodels_screen(X: np.ndarray, y: np.ndarray, G: np.ndarray) -> Call:
    Z = with_ones(X)
    return on_all_cores(_additions, G.shape[1], Z, y, G.T.copy(), statsmodels_fit("binomial", Z, y)[0])


def numpy_screen(X: np.ndarray, Y: np.ndarray, G: np.ndarray) -> Call:
    """Least squares on what the design leaves of the candidates and of each response."""
    Z = with_ones(X)

    def call() -> tuple[np.ndarray, np.ndarray]:
        Q = np.linalg.qr(Z)[0]
        left, residual = G - Q @ (Q.T @ G), Y - (Y @ Q) @ Q.T
        squares = np.einsum("nm,nm->m", left, left)
        coef = residual @ left / squares
        rss = np.vecdot(residual, residual)[..., None] - coef**2 * squares
        return coef, np.sqrt(rss / (len(Z) - Z.shape[1] - 1) / squares)

    return call


def sklearn_folds(family: str, X: np.ndarray, y: np.ndarray, folds: np.ndarray) -> Call:
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    def call() -> float:
        if family == "gaussian":
            return np.mean((y - cross_val_predict(LinearRegression(), X, y, cv=PredefinedSplit(folds))) ** 2)
        model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
        eta = cross_val_predict(model, X, y, cv=PredefinedSplit(folds), method="decision_function")
        return 2 * np.mean(np.logaddexp(0, eta) - y * eta)

    return call


def in_r(code: str, X: np.ndarray, y: np.ndarray, packages: tuple[str, ...] = ()) -> Call:
    """`code` sees `X`, `y` and the frame `d`, and its value is a vector. R times it, after a run on a few columns."""
    import shutil
    import subprocess
    import tempfile

    check = "".join(f"library({name});" for name in packages) + "0"
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", check], capture_output=True).returncode:
        raise ImportError("R, or one of its packages")

    def call() -> Timed:
        with tempfile.NamedTemporaryFile() as file:
            np.c_[X, y].T.tofile(file.name)
            script = f"""{check}
                all <- matrix(readBin("{file.name}", "double", {X.size + y.size}), {len(y)}); y <- all[, ncol(all)]
                job <- function(X, d = data.frame(X, y)) {{ {code} }}
                invisible(job(all[, 1:3])); X <- all[, -ncol(all)]
                seconds <- system.time(answer <- job(X))[3]; cat("", seconds, sprintf("%.15g", answer), "\\n")"""
            output = subprocess.run(["Rscript", "-"], input=script, check=True, capture_output=True, text=True).stdout
        seconds, *answer = map(float, output.splitlines()[-1].split())
        return Timed(np.array(answer), seconds)

    return call


def numpy_bootstrap(X: np.ndarray, y: np.ndarray, reps: int) -> Call:
    """Each resample's normal equations, from one product of the drawn rows."""
    both = np.c_[with_ones(X), y]

    def call() -> tuple[np.ndarray]:
        rng, draws = np.random.default_rng(0), []
        for _ in range(reps):
            rows = both.take(rng.integers(len(y), size=len(y)), 0)
            products = rows.T @ rows
            draws.append(np.linalg.solve(products[:-1, :-1], products[:-1, -1]))
        return (np.array(draws),)

    return call


def statsmodels_diagnostics(X: np.ndarray, y: np.ndarray) -> Call:
    from statsmodels.regression.linear_model import OLS

    Z = with_ones(X)

    def call() -> tuple[np.ndarray, ...]:
        influence = OLS(y, Z, hasconst=True).fit().get_influence()
        return influence.hat_matrix_diag, influence.resid_studentized_internal, influence.cooks_distance[0]

    return call


def statsmodels_manova(formula: str, frame: Any) -> Call:
    from statsmodels.multivariate.manova import MANOVA

    def call() -> list[float]:
        tests = MANOVA.from_formula(formula, frame).mv_test(skip_intercept_test=True).results
        return [float(test["stat"].loc["Wilks' lambda", "Value"]) for test in tests.values()]

    return call
