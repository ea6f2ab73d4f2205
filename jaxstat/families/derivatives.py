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
        except Exception:  # A rule may refuse a derivative that nothing will ask for. Then share no compiled code.
            return object()
        jaxpr = traced.jaxpr
    return tuple(keys)


def _derivative(differentiate: Any, jaxpr: Any, constants: list[Array], arguments: list[Array]) -> Any:
    real = tuple(i for i, value in enumerate(arguments) if jnp.issubdtype(value.dtype, jnp.floating))
    return differentiate(partial(jax.core.eval_jaxpr, jaxpr, constants), real)(*arguments)


def _own_rules(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            home = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
            if not home.startswith(_LIBRARIES) or "control_flow" in home:  # `custom_root` is given the user's function.
                yield equation.primitive.name
        for option in equation.params.values():
            for inner in option if type(option) in (tuple, list) else [option]:
                if hasattr(inner, "eqns"):
                    yield from _own_rules(inner)
