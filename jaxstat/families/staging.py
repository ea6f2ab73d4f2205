"""A user's function, traced into a program that compares by content.

Keying compiled code on the function itself would compile again for every new lambda, and would not notice when a
variable that it reads has changed.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array, allowing, is_64_bit, is_traced, run_compiled
from jaxstat.code_cache import refuse_if_forked
from jaxstat.errors import DataError
from jaxstat.families.closures import content_key
from jaxstat.families.derivatives import derivative_key, has_own_rules
from jaxstat.families.fingerprints import Fingerprint, fingerprint
from jaxstat.families.programs import Code, lift_numbers
from jaxstat.snapshots import snapshot


class Trace(NamedTuple):
    jaxpr: Any
    constants: list[Array]
    key: Fingerprint
    derivatives: Hashable


class Staged:
    """Call it with the traced values that the function closed over, and then the function's own arguments."""

    def __init__(self, trace: Trace, types: list[jax.ShapeDtypeStruct], recipe: tuple) -> None:
        self.jaxpr, self.constants, self._key, self._derivatives = trace
        self.captured_types, self._recipe = types, recipe
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Staged) and (self._key, self._derivatives) == (other._key, other._derivatives)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<program {self._key.digest}>"

    def __call__(self, captured: Sequence[Array], *arguments: Any) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, *self.bind(captured, *arguments))[0]

    def on_host(self, apply: Callable[[Callable[[Array], Array], Array], Array], values: np.ndarray) -> np.ndarray:
        """`apply(function, values)`, compiled, for a function of one array that closes over no tracer."""
        with allowing(values.dtype):
            code, numbers = _lifted(self.jaxpr)
        static = apply, code, self._derivatives
        return run_compiled(_apply_code, static, values, self.constants, numbers, dtype=values.dtype)

    def bind(self, captured: Sequence[Array], *arguments: Any) -> list[Any]:
        """The program's inputs: its constants as one list, and then each argument."""
        values = iter(captured)
        constants = [next(values) if constant is None else constant for constant in self.constants]
        leaves = zip(jax.tree.leaves(arguments), self.jaxpr.invars, strict=True)
        return [constants, *(jnp.asarray(a, var.aval.dtype) for a, var in leaves)]


_lifted = lru_cache(maxsize=128)(lift_numbers)


def _apply_code(static: tuple[Callable, Code, Hashable], values: Array, constants: list, numbers: list) -> Array:
    apply, code, _ = static
    return apply(lambda argument: code(constants, numbers, argument)[0], values)


def stage(name: str, function: Callable[..., Any], *arguments: Any, scalar: bool = True) -> tuple[Staged, list[Array]]:
    """Trace a function that returns one array. Also returns the caller's tracers that it closes over."""
    refuse_if_forked()
    leaves, structure = jax.tree.flatten(arguments)
    kinds = tuple((a.shape, a.dtype) for a in leaves)
    recipe, content = (name, function, structure, kinds, is_64_bit()), content_key(function)
    precision = jax.config.jax_default_matmul_precision
    known = [] if content is None else _earlier_trace(content, scalar, precision, *recipe[2:])
    if known:
        return Staged(known[0], [], recipe), []
    traced, shape = _trace(name, function, arguments)
    if has_own_rules(traced.jaxpr):
        # JAX runs a rule when a derivative is taken, which may be long after the fit.
        traced, shape = _trace(name, snapshot(function), arguments)
    if scalar and getattr(shape, "shape", None) != ():
        found = f"shape {shape.shape}" if hasattr(shape, "shape") else type(shape).__name__
        raise DataError(f"{name} must return one number for one row, but returns {found}")
    captured = [value for value in traced.consts if is_traced(value)]
    constants = [None if is_traced(value) else np.array(value) for value in traced.consts]
    types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in captured]
    trace = Trace(traced.jaxpr, constants, fingerprint(traced.jaxpr, constants), derivative_key(traced.jaxpr))
    if content is not None and not captured and content_key(function) == content:  # It may change what it reads.
        known.append(trace)
    return Staged(trace, types, recipe), captured


def _trace(name: str, function: Callable[..., Any], arguments: tuple) -> tuple[Any, Any]:
    try:
        return jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise DataError(
            f"{name} cannot be traced by JAX. Write it with jax.numpy, not NumPy, SciPy or math, and with jnp.where in "
            f"place of `if`. {str(error).splitlines()[0]}"
        ) from error


@lru_cache(maxsize=128)
def _earlier_trace(*key: Any) -> list[Trace]:
    """Empty, until a trace is put in it."""
    return []


def flatten_captured(captured: list[list[Array]], dtype: np.dtype) -> Array:
    values = [value.ravel().astype(dtype) for program in captured for value in program]
    return jnp.concatenate(values) if values else None


def unflatten_captured(programs: Iterable[Staged], scalars: Sequence[Array]) -> list[list[Array]]:
    values = iter(scalars)
    return [
        [
            jnp.array([next(values) for _ in range(kind.size)]).reshape(kind.shape).astype(kind.dtype)
            for kind in program.captured_types
        ]
        for program in programs
    ]
