"""A key for the derivatives that a user has written by hand. A traced program holds those only as names."""

import os
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxstat.backend import Array
from jaxstat.families.fingerprints import fingerprint

_LIBRARIES = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def derivative_key(jaxpr: Any) -> Hashable:
    """What its first two derivatives compute, as far as they come from the user's rules."""
    keys: list[Hashable] = []
    while len(keys) < 2 and (rules := set(_own_rules(jaxpr))):
        inputs = [[var.aval for var in part] for part in (jaxpr.constvars, jaxpr.invars)]
        differentiate = jax.jacrev if "custom_vjp_call" in rules else jax.jacfwd
        try:
            traced = jax.make_jaxpr(partial(_derivative, differentiate, jaxpr))(*inputs)
            keys.append(fingerprint(traced.jaxpr, traced.consts))
        except (NotImplementedError, TypeError, ValueError):
            # JAX cannot take this derivative, and will say so again if it is asked for. Share no compiled code.
            return object()
        jaxpr = traced.jaxpr
    return tuple(keys)


def _derivative(differentiate: Any, jaxpr: Any, constants: list[Array], arguments: list[Array]) -> Any:
    real = tuple(i for i, value in enumerate(arguments) if jnp.issubdtype(value.dtype, jnp.floating))
    return differentiate(partial(jax.core.eval_jaxpr, jaxpr, constants), real)(*arguments)


def _is_library_rule(equation: Any) -> bool:
    """A user may put a rule of their own on a library's function, so both must come from one of its files."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    home = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
    rule = equation.params["jvp_jaxpr_fun"].debug_info.func_filename
    # `custom_root` is given the user's function.
    return home == rule and home.startswith(_LIBRARIES) and "control_flow" not in home


def has_own_rules(jaxpr: Any) -> bool:
    return any(_own_rules(jaxpr))


def _own_rules(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call") and not _is_library_rule(equation):
            yield equation.primitive.name
        for option in equation.params.values():
            for inner in option if type(option) in (tuple, list) else [option]:
                if hasattr(inner, "eqns"):
                    yield from _own_rules(inner)
