"""The sweep's inputs, and how a case is registered."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.harness import Call, Workload
from benchmarks.workloads import predictors

SHAPES = {"small": (230, 4, 0), "tall": (270_000, 14, 0), "wide": (6100, 500, 0), "factor": (23_000, 3, 310)}
"""Rows, numeric columns, and levels of a factor."""

CASES: dict[str, tuple[Callable[["Data"], Workload], dict[str, tuple[int, ...]]]] = {}


def case(*names: str, **own: tuple[int, ...]) -> Callable:
    """For the shapes of these `names`, and for any with sizes of their `own`."""
    shapes = {name: SHAPES[name] for name in names} | {name: (*size, 0)[:3] for name, size in own.items()}
    return lambda build: CASES.setdefault(build.__name__, (build, shapes)) and build


class Data:
    """Predictors with a response of each kind, as arrays and as a frame."""

    def __init__(self, rng: np.random.Generator, n: int, p: int, levels: int) -> None:
        self.rng, self.n, self.p, self.X = rng, n, p, predictors(rng, n, p) + rng.uniform(-2, 2, p)
        self.codes = rng.permutation(n) % (levels or 3)
        slopes = rng.normal(0, 0.6 / p**0.5, p)
        self.eta = (self.X - self.X.mean(0)) @ slopes + rng.normal(0, 0.15, levels or 3)[self.codes]
        self.names = [f"v{j}" for j in range(p)]
        self.terms = " + ".join([*self.names, "g"])

    def response(self, family: str, *members: int) -> np.ndarray:
        rng, eta = self.rng, np.broadcast_to(self.eta, (*members, self.n))
        draw = {
            "gaussian": lambda: rng.normal(eta),
            "binomial": lambda: rng.logistic(eta) > 0,
            "poisson": lambda: rng.poisson(np.exp(1 + eta)),
            "negative_binomial": lambda: rng.poisson(rng.gamma(2, np.exp(1 + eta) / 2)),
            "gamma": lambda: rng.gamma(4, np.exp(eta) / 4),
        }
        return draw[family]().astype(float)

    def frame(self, family: str) -> pd.DataFrame:
        levels = np.array([f"level {code:03}" for code in range(self.codes.max() + 1)], object)
        return pd.DataFrame(self.X, columns=self.names).assign(g=levels[self.codes], y=self.response(family))

    @cached_property
    def Z(self) -> np.ndarray:
        return peers.with_ones(self.X)

    @cached_property
    def clusters(self) -> np.ndarray:
        return self.rng.integers(self.n // 8, size=self.n)


def beside(ours: Call, tolerance: float = 2e-3, **others: Call) -> Workload:
    """Answers are arrays, or tuples of them of which a peer may give the first few. Their order does not count."""

    def check(ours: Any, theirs: Any) -> None:
        pairs = zip(*((answer if isinstance(answer, tuple) else (answer,)) for answer in (ours, theirs)), strict=False)
        for mine, other in (map(partial(np.sort, axis=None), pair) for pair in pairs if pair[1] is not None):
            np.testing.assert_allclose(mine, other, tolerance, tolerance * np.abs(mine).mean())

    return Workload(ours, {name: lambda call=call: call for name, call in others.items()}, check)
