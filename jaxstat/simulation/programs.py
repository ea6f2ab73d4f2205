"""One replicate of one setting as a traced program, and the kernel that runs a block of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstat.backend import Array, is_traced
from jaxstat.engine.blocks import spans
from jaxstat.engine.devices import devices, kernel_elements, run_members
from jaxstat.engine.memory import floor_power
from jaxstat.errors import DataError
from jaxstat.families.fingerprints import Fingerprint, fingerprint
from jaxstat.families.programs import Code, lift_numbers
from jaxstat.simulation.outcomes import Naming, Outcome, read_outcome


class Program(NamedTuple):
    code: Code
    structure: Any
    constants: list[Array]
    values: list[np.ndarray]
    """The numbers that the program takes after its key."""
    namings: tuple[Naming, ...]

    @property
    def shapes(self) -> list[Outcome]:
        return self.structure.unflatten(var.aval for var in self.code.jaxpr.outvars)

    @property
    def key(self) -> Fingerprint:
        return fingerprint(self.code.jaxpr, [*self.constants, *self.values])

    def block(self, reps: int) -> int:
        """On a CPU it is the same for up to eight devices, so that their results are the same to the last bit."""
        sizes = (getattr(var.aval, "size", 1) for equation in self.code.jaxpr.eqns for var in equation.outvars)
        share = reps // max(len(devices()), 8 if devices()[0].platform == "cpu" else 1)
        return floor_power(min(2 * kernel_elements() // max(*sizes, 64), share))

    def run(
        self, seed: Array, replicates: range, reps: int, store: Callable[[slice, list[Outcome]], None], label: str
    ) -> None:
        """Some of a study's `reps` replicates."""
        first, block, words = replicates.start, self.block(reps), np.asarray(jax.random.key_data(seed))
        blocks = [slice(first + at.start, first + at.stop) for at in spans(len(replicates), block)]

        def load(at: slice) -> np.ndarray:
            return np.arange(at.start, at.start + block, dtype=np.uint32)

        dtype = jax.dtypes.canonicalize_dtype(float)
        run_members(
            _replicates_kernel,
            (self.code, self.structure),
            (words, self.constants, self.values),
            load,
            store,
            blocks,
            dtype,
            label,
        )


def _replicates_kernel(
    static: tuple[Code, Any], index: Array, seed: Array, constants: list[Array], values: list[Array]
) -> Any:
    (code, structure), key = static, jax.random.wrap_key_data(seed, impl="threefry2x32")

    def one(i: Array) -> Any:
        return structure.unflatten(code(constants, values, jax.random.fold_in(key, i)))

    return jax.vmap(one)(index)


def trace_setting(
    generate: Callable[..., Any], estimators: Mapping[str, Callable[[Any], Any]], seed: Array, setting: dict[str, Any]
) -> Program:
    namings: list[Naming] = []

    def estimate_from(data: Any, title: str) -> Outcome:
        # Each estimator gets containers of its own, which it may change.
        outcome, naming = read_outcome(estimators[title](jax.tree.map(lambda leaf: leaf, data)), title)
        namings.append(naming)
        return outcome

    def one(key: Array) -> list[Outcome]:
        data = generate(key, **setting)
        return [estimate_from(data, title) for title in estimators]

    try:
        with jax.default_matmul_precision("highest"):
            traced, shape = jax.make_jaxpr(one, return_shape=True)(seed)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise DataError(
            "generate and estimate are compiled, so they must work inside jax.jit: use jax.numpy and jax.random, and "
            f"pass arrays, not formulas and frames. {str(error).splitlines()[0]}"
        ) from error
    if is_traced(seed, *traced.consts):
        raise DataError("simulate cannot be called inside jit, vmap or grad")
    if not _reads(traced.jaxpr, traced.jaxpr.invars[0]):
        raise DataError(
            "generate does not use its key, so every replicate would be the same. Draw with jax.random, not with "
            "NumPy, which would run once only"
        )
    held = zip(traced.consts, traced.jaxpr.constvars, strict=True)
    constants = [a if isinstance(a, jax.Array) else np.asarray(a, var.aval.dtype) for a, var in held]  # type: ignore[attr-defined]
    code, values = lift_numbers(traced.jaxpr)
    return Program(code, jax.tree.structure(shape), constants, values, tuple(namings))


def _reads(jaxpr: Any, variable: Any) -> bool:
    return any(var is variable for equation in jaxpr.eqns for var in equation.invars)
