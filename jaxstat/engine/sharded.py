"""One fit whose rows are split among the devices. The whole search is one program, which sums over them."""

import mmap
from functools import partial

import jax
import numpy as np

from jaxstat.backend import Array, allowing, fetch
from jaxstat.engine.blocks import padded_length
from jaxstat.engine.devices import (
    AXIS,
    devices,
    is_one_cpu,
    own_places,
    replicate,
    room_on_devices,
    run_sharded,
    shard,
    split,
)
from jaxstat.engine.narrow import Origin, about_origin
from jaxstat.engine.packing import pack, pad, unpack
from jaxstat.engine.problem import Problem, Settings, Solution
from jaxstat.engine.tall import TALL_ELEMENTS, fit_tall


def is_for_devices(problem: Problem) -> bool:
    """Data that are on a device stay there. The host streams a file, and what the devices have no room for."""
    if isinstance(problem.X, jax.Array):
        return True
    return (
        problem.X.size > TALL_ELEMENTS
        and not is_one_cpu()
        and 8 * problem.X.size < room_on_devices()
        and not _is_mapped(problem.X)
    )


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def fit_sharded(settings: Settings, problem: Problem) -> Solution:
    inner, (n, q), origin = settings.for_kernels(), problem.X.shape, Origin()
    if settings.single:
        problem, origin = about_origin(settings, problem)
    group = devices(inner.dtype)
    rows, others = Problem(problem.X, **problem.vectors), problem._replace(X=None, **dict.fromkeys(problem.vectors))
    length = -(-n // len(group))
    if isinstance(problem.X, jax.Array):
        length = length if problem.X.size > TALL_ELEMENTS else padded_length(max(length, 64), 4)
        with jax.ensure_compile_time_eval(), allowing(inner.dtype):
            own = jax.device_put(pad(rows, 0, length * len(group), inner.dtype), split(group))
    else:
        length = padded_length(length, 16)
        mine = [i * length for i in own_places(group)]
        own = shard([pad(fetch(rows).rows(slice(i, i + length)), 0, length, inner.dtype) for i in mine], inner.dtype)
    packed = run_sharded(_rows_kernel, inner, own, (replicate(others, inner.dtype),), inner.dtype)[0]
    solution = unpack(packed, settings, q + settings.intercept, length * len(group) - n)
    return fetch(origin).restore(solution, settings.dtype)


def _rows_kernel(settings: Settings, rows: Problem, others: Problem) -> Array:
    problem = others._replace(X=rows.X, **rows.vectors).astype(settings.dtype)
    return pack(fit_tall(settings, problem, partial(jax.lax.psum, axis_name=AXIS)))
