"""What one replicate's estimator returns, as a vector of named estimates with their errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array
from jaxstat.data.sample import named_leaves
from jaxstat.errors import DataError, Status
from jaxstat.results.base import Result
from jaxstat.results.inference import Inference
from jaxstat.results.multiple import MultivariateFit
from jaxstat.results.tables import entry_names


class Outcome(NamedTuple):
    """The errors are NaN where there are none, and `df` is infinite where limits are normal."""

    coef: Array
    se: Array
    df: Array
    status: Array


class Naming(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    """Of `coef` as the estimator gave it; flat for a pytree."""


def read_outcome(returned: Any, title: str) -> tuple[Outcome, Naming]:
    """A fit, an array, or a pytree of both. Its status is its fits' worst; without any, whether it is finite."""
    paths, leaves = labelled_leaves(returned)
    if not leaves:
        raise DataError(f"{title} must return a fit, an array or a pytree of them, but returns {returned!r}")
    outcomes, namings = zip(
        *(_read_leaf(leaf, path, title) for path, leaf in zip(paths, leaves, strict=True)), strict=True
    )
    coef, se, df = (
        jnp.concatenate([jnp.ravel(part) for part in field]) for field in list(zip(*outcomes, strict=True))[:3]
    )
    status = jnp.stack([outcome.status for outcome in outcomes]).max()
    names = tuple(name for naming in namings for name in naming.names)
    if not names or len(set(names)) < len(names):
        raise DataError(f"{title} must return some numbers, each with a name of its own; the names are {names[:12]}")
    return Outcome(coef, se, df, status), Naming(names, namings[0].shape if paths == [""] else (len(names),))


def labelled_leaves(tree: Any, lists: bool = False) -> tuple[list[str], list[Any]]:
    """With `lists`, a list counts as an array."""
    return named_leaves(tree, lambda node: isinstance(node, Result) or (lists and isinstance(node, list)))[:2]


def _read_leaf(leaf: Any, path: str, title: str) -> tuple[Outcome, Naming]:
    if isinstance(leaf, (Inference, MultivariateFit)):
        coef, several = jnp.asarray(leaf.coef), isinstance(leaf, MultivariateFit)
        df = (leaf._design if isinstance(leaf, MultivariateFit) else leaf)._estimate.df
        df = jnp.inf if df is None else jnp.expand_dims(df, (-1, -2)[: 1 + several])
        # An error that supports no test gives no limits either.
        se = jnp.where(jnp.isnan(leaf.stat), jnp.nan, leaf.se)
        terms = (
            [f"{name}:{y}" for name in leaf.names for y in leaf.responses]
            if isinstance(leaf, MultivariateFit)
            else leaf.names
        )
        members = np.ndindex(coef.shape[: coef.ndim - 1 - several])
        names = tuple(f"{path}{'.' * bool(path)}{term}{list(at) or ''}" for at in members for term in terms)
        outcome = Outcome(coef, se, jnp.broadcast_to(df, coef.shape), getattr(leaf, "status", None))
    elif isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float)) and not jnp.iscomplexobj(leaf):
        coef = jnp.asarray(leaf)
        coef = coef if coef.dtype in (np.float32, np.float64) else coef.astype(float)
        outcome, names = (
            Outcome(coef, coef * jnp.nan, jnp.full_like(coef, jnp.inf), None),
            entry_names(path, coef.shape),
        )
    else:
        raise DataError(
            f"{title} returns a {type(leaf).__name__}, which has no real coef; return the numbers that you need"
        )
    status = outcome.status if outcome.status is not None else Status.INVALID.value * ~jnp.isfinite(coef).all()
    return outcome._replace(df=outcome.df.astype(coef.dtype), status=jnp.asarray(status, np.int32).max()), Naming(
        names, coef.shape
    )
