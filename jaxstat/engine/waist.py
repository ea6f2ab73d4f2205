"""The waist of a row's likelihood: the few scalars, such as a linear predictor, through which all parameters pass.

Derivatives are taken in those scalars, row by row, and gathered by matrix products, as a GLM's are in `eta`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstat.backend import Array


class Waist(NamedTuple):
    before: Any
    """The program up to the waist. It returns the waist, and then whatever else `after` reads."""
    after: Any
    by_row: tuple[bool, ...]
    """Whether each of the scalars depends on the row."""

    @classmethod
    def of(cls, jaxpr: Any) -> "Waist":
        """The program's arguments are the parameters and then the row's values."""
        moving, by_row = _dependents(jaxpr, jaxpr.invars[:1]), _dependents(jaxpr, jaxpr.invars[1:])
        early: list[Any] = []
        late: list[Any] = []
        read_early: set[int] = set()
        # Beyond the waist lies the arithmetic on scalars that nothing before it reads.
        for equation in reversed(jaxpr.eqns):
            shapes = {var.aval.shape for var in equation.invars if id(var) in moving}
            if shapes == {()} and read_early.isdisjoint(map(id, equation.outvars)):
                late.insert(0, equation)
            else:
                early.insert(0, equation)
                read_early.update(map(id, equation.invars))
        made_late = {id(var) for equation in late for var in equation.outvars}
        read_late = [*(var for equation in late for var in equation.invars), *jaxpr.outvars]
        crossing = {id(var): var for var in read_late if id(var) not in made_late and not hasattr(var, "val")}
        inside = [key for key, var in crossing.items() if key in moving and var.aval.dtype.kind in "fc"]
        passed = [crossing.pop(key) for key in inside] + list(crossing.values())
        after = jaxpr.replace(constvars=[], invars=passed, eqns=late)
        return cls(jaxpr.replace(eqns=early, outvars=passed), after, tuple(key in by_row for key in inside))

    @property
    def is_narrow(self) -> bool:
        """Whether it saves work over derivatives in every parameter."""
        width, is_real = len(self.by_row), all(var.aval.dtype.kind != "c" for var in self.after.invars)
        return is_real and 0 < width <= min(self.before.invars[0].aval.size // 2, 6)

    def expand(self, bind: Callable[..., list[Any]], point: Array, values: tuple, weight: Array) -> tuple[Array, ...]:
        """The rows' terms, and the weighted gradient and Hessian, yet to be made symmetric.

        `bind(point, row)` gives the program's inputs.
        """
        k = len(self.by_row)

        def before(point: Array, row: tuple) -> list[Array]:
            return jax.core.eval_jaxpr(self.before, *bind(point, row))

        def in_waist(row: tuple) -> tuple[Array, list[Array], list[list[Array]]]:
            crossing = before(point, row)
            after = jax.value_and_grad(lambda waist: jax.core.eval_jaxpr(self.after, [], *waist, *crossing[k:])[0])
            (term, slopes), along = jax.linearize(after, crossing[:k])
            units = ([jnp.full_like(part, i == j) for j, part in enumerate(slopes)] for i in range(k))
            return term, slopes, [along(unit)[1] for unit in units]

        terms, slopes, bends = jax.vmap(in_waist)(values)

        def linear(point: Array) -> Array:
            waist = jax.vmap(before, (None, 0))(point, values)[:k]
            return sum((weight * slope) @ part for slope, part in zip(slopes, waist, strict=True))

        def jacobian(i: int) -> Array:
            of_row = jax.grad(lambda point, row: before(point, row)[i])
            if self.by_row[i]:
                return jax.vmap(of_row, (None, 0))(point, values)
            return of_row(point, tuple(field[0] for field in values))[None]

        hessian, gradient = jax.jacfwd(lambda point: (jax.grad(linear)(point),) * 2, has_aux=True)(point)
        jacobians = [jacobian(i) for i in range(k)]
        for i, left in enumerate(jacobians):
            if self.by_row[i]:
                # Blocks with a scalar that all rows share are counted twice here, and not in that scalar's turn.
                right = sum(
                    ((2 - own) * weight * b)[:, None] * J
                    for own, b, J in zip(self.by_row, bends[i], jacobians, strict=True)
                )
            else:
                pairs = zip(self.by_row, bends[i], jacobians, strict=True)
                right = sum((weight @ b) * J for own, b, J in pairs if not own)
            hessian = hessian + left.T @ right
        return terms, gradient, hessian


def _dependents(jaxpr: Any, sources: list[Any]) -> set[int]:
    found = set(map(id, sources))
    for equation in jaxpr.eqns:
        if not found.isdisjoint(map(id, equation.invars)):
            found.update(map(id, equation.outvars))
    return found
