"""A traced program with its real numbers taken out, so that those that differ only in them share a compilation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstat.backend import Array
from jaxstat.families.fingerprints import fingerprint


class Code:
    """Equal if the programs are."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr, self.key = jaxpr, fingerprint(jaxpr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key.digest)

    def __call__(self, constants: list[Array], numbers: list[Array], *arguments: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *arguments, *numbers)


def lift_numbers(jaxpr: Any) -> tuple[Code, list[np.ndarray]]:
    """The code, and the numbers that it takes in place of the program's own."""

    def is_number(var: Any) -> bool:
        return hasattr(var, "val") and jnp.issubdtype(var.aval.dtype, jnp.floating)

    numbers = [np.asarray(var.val, var.aval.dtype) for eqn in jaxpr.eqns for var in eqn.invars if is_number(var)]
    arguments = jax.make_jaxpr(lambda *_: ())(*numbers).jaxpr.invars
    unused = iter(arguments)
    eqns = [eqn.replace(invars=[next(unused) if is_number(var) else var for var in eqn.invars]) for eqn in jaxpr.eqns]
    return Code(jaxpr.replace(invars=[*jaxpr.invars, *arguments], eqns=eqns)), numbers
