"""Data and independent answers that several test files use."""

import warnings
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxstat as js

FAMILIES = ("gaussian", "binomial", "poisson", "gamma", "quasibinomial", "quasipoisson")

# Each link's mean, written the plain way, and its inverse.
LINKS = {
    "logit": (jax.nn.sigmoid, special.logit),
    "probit": (jax.scipy.special.ndtr, special.ndtri),
    "cloglog": (lambda eta: 1 - jnp.exp(-jnp.exp(eta)), lambda mu: np.log(-np.log(1 - mu))),
    "log": (jnp.exp, np.log),
    "identity": (lambda eta: eta, lambda mu: mu),
    "inverse": (lambda eta: 1 / eta, lambda mu: 1 / mu),
    "sqrt": (lambda eta: eta**2, np.sqrt),
}

TEXTBOOK_LOGLIK = {
    "gaussian": lambda y, mu: -((y - mu) ** 2) / 2,
    "binomial": lambda y, mu: y * jnp.log(mu) + (1 - y) * jnp.log(1 - mu),
    "poisson": lambda y, mu: y * jnp.log(mu) - mu,
    "gamma": lambda y, mu: -y / mu - jnp.log(mu),
}


def sample(family, link, n=150, seed=0, members=()):
    """Means between about 0.3 and 0.6, which every link allows."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 2))
    mean, inverse = LINKS[link]
    low, high = inverse(0.35), inverse(0.55)
    mu = np.broadcast_to(mean((low + high) / 2 + (high - low) / 2 * X @ [0.7, -0.3]), (*members, n))
    draw = {
        "gaussian": lambda: rng.normal(mu, 0.05),
        "binomial": lambda: rng.random(mu.shape) < mu,
        "poisson": lambda: rng.poisson(mu),
        "gamma": lambda: rng.gamma(30, mu / 30),
    }
    return X, draw[family.removeprefix("quasi")]().astype(float)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def close(actual, expected, rtol=1e-7, atol=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def same_fit(a, b, fields=("coef", "se", "pvalue", "loglik", "df_resid", "nobs", "status"), rtol=1e-6):
    for field in fields:
        np.testing.assert_allclose(getattr(a, field), getattr(b, field), rtol=rtol, atol=1e-9, err_msg=field)


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", js.FitWarning)
        yield


def central_difference(function, at, step=1e-5):
    """The Jacobian, with the input's axes last."""
    basis = np.eye(at.size).reshape(-1, *at.shape)
    columns = [(np.asarray(function(at + step * e)) - function(at - step * e)) / (2 * step) for e in basis]
    return np.stack(columns, -1).reshape(*np.shape(columns[0]), *at.shape)


def separated_rows(Z, signs):
    """By a linear program: the rows that a direction can move their own way while it moves no other the wrong way."""
    free, (n, p) = signs != 0, Z.shape
    if not free.any():
        return np.zeros(n, bool)
    count = free.sum()
    result = optimize.linprog(
        np.r_[np.zeros(p), -np.ones(count)],
        A_ub=np.c_[-signs[free, None] * Z[free], np.eye(count)],
        b_ub=np.zeros(count),
        A_eq=np.c_[Z[~free], np.zeros((n - count, count))],
        b_eq=np.zeros(n - count),
        bounds=[(None, None)] * p + [(0, 1)] * count,
    )
    rows = np.zeros(n, bool)
    rows[free] = result.x[p:] > 0.5
    return rows


def limit_by_program(Z, signs, row):
    """The limit of `row @ coef` over all separating directions: an infinity, NaN if they disagree, or 0."""
    free = signs != 0
    constraints = dict(A_ub=-signs[free, None] * Z[free], b_ub=np.zeros(free.sum()), bounds=(-1, 1))
    constraints.update(A_eq=Z[~free], b_eq=np.zeros((~free).sum()))
    falls, rises = (optimize.linprog(side * row, **constraints).fun < -1e-8 for side in (1, -1))
    return np.nan if falls and rises else np.inf if rises else -np.inf if falls else 0.0
