"""What makes a result an immutable pytree whose numbers are worked out when they are first asked for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, wraps
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxstat.backend import fetch, is_traced
from jaxstat.code_cache import refuse_if_forked
from jaxstat.data.kept import hashing_once
from jaxstat.engine.devices import using
from jaxstat.inference.estimate import Test
from jaxstat.results.tables import Summary

HOST, DEVICE, TRACED = range(3)


class Result:
    """Subclasses are built as `cls(static, arrays)`, with `static` hashable and `arrays` a pytree.

    Each needs a table in `jaxstat.storage`, which gives it its `pickle` and `copy` too.
    """

    _static: Any
    _arrays: Any

    _single = False
    """Whether numbers that were worked out in double precision are given out in single."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, lambda fixed, arrays: cls(fixed[0], arrays[0], fixed[1]))

    def _flatten(self) -> tuple[tuple, tuple]:
        # This is how the data enter a caller's `jit`, inside which they can no longer be checked.
        self._check_shared()
        return (self._arrays,), (self._static, self._single)

    def _check_shared(self) -> None:
        """Raise if an array that it shares with the caller has changed."""

    def _leaves(self) -> list[Any]:
        """Its arrays, and those of any result inside it, for their kinds and not their values."""
        nodes = jax.tree.leaves(self._arrays, is_leaf=lambda node: isinstance(node, Result))
        return [leaf for node in nodes for leaf in (node._leaves() if isinstance(node, Result) else [node])]

    def __init__(self, static: Any, arrays: Any, single: bool = False) -> None:
        self.__dict__.update(_static=static, _arrays=arrays, _single=single)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    @cached_property
    def _place(self) -> int:
        leaves = self._leaves()
        return TRACED if is_traced(*leaves) else DEVICE if any(isinstance(a, jax.Array) for a in leaves) else HOST

    @cached_property
    def _on_host(self) -> Self:
        """The result that does the work: in NumPy, and with all its digits."""
        if self._place == HOST:
            return self._unrounded()
        widen = self._single and self._place == DEVICE
        return self._mapped(lambda a: np.asarray(a, float if widen and a.dtype == np.float32 else None))._unrounded()

    def _unrounded(self) -> Self:
        return type(self)(self._static, self._arrays) if self._single else self

    def _mapped(self, move: Callable[[Any], Any]) -> Self:
        """With its arrays moved to or from a device."""
        return jax.tree.map(move, self)

    @property
    def _form(self) -> "Form":
        return Form.like(*(self._leaves() if self._place == DEVICE else ()), single=self._single)

    def _describe(self) -> Summary:
        raise NotImplementedError

    @hashing_once
    def summary(self) -> Summary:
        """The printed table; a notebook shows it as HTML."""
        return self._on_host._describe()

    def __repr__(self) -> str:
        return f"<traced {type(self).__name__}>" if self._place == TRACED else str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class WithData(Result):
    """Its arrays are its estimates and then its data, which stay where they came until some row is needed."""

    @cached_property
    def _place(self) -> int:
        if is_traced(*jax.tree.leaves(self._arrays)):
            return TRACED
        return DEVICE if isinstance(self._arrays[0].status, jax.Array) else HOST

    def _mapped(self, move: Callable[[Any], Any]) -> Self:
        return type(self)(self._static, (jax.tree.map(move, self._arrays[0]), *self._arrays[1:]), self._single)

    def _at_hand[T](self, data: T) -> T:
        return data if self._place == TRACED else fetch(data)


class Form(NamedTuple):
    """How a caller gets numbers back: in the kind of array that came in, and in the precision that was asked for."""

    on_device: bool = False
    device: Any = None
    """The one that the input was committed to, if any."""
    single: bool = False

    @classmethod
    def like(cls, *inputs: Any, single: bool = False) -> "Form":
        arrays = [a for a in inputs if type(a) is not np.ndarray and isinstance(a, jax.Array) and not is_traced(a)]
        homes = {device for array in arrays if array.committed for device in array.devices()}
        return cls(bool(arrays), homes.pop() if len(homes) == 1 else None, single)

    def working(self) -> AbstractContextManager:
        return nullcontext() if self.device is None else using([self.device])

    def deliver[T](self, values: T) -> T:
        if not (self.on_device or self.single):
            return values
        return jax.tree.map(self._deliver_one, values, is_leaf=lambda node: isinstance(node, Result))

    def _deliver_one(self, value: Any) -> Any:
        if not isinstance(value, Result):
            narrow = self.single and getattr(value, "dtype", None) == np.float64
            return self._placed(value.astype(np.float32) if narrow else value)
        moved = value._mapped(self._placed) if self.on_device and value._place == HOST else value
        result = type(value)(moved._static, moved._arrays, self.single)
        if value._place == HOST:
            result.__dict__["_on_host"] = value._on_host
        return result

    def _placed(self, value: Any) -> Any:
        if self.on_device:
            refuse_if_forked()
        is_numbers = isinstance(value, (np.ndarray, np.generic)) and value.dtype != object
        with jax.ensure_compile_time_eval():
            return jax.device_put(value, self.device) if self.on_device and is_numbers else value


class derived[T]:
    """A property that is computed once, in NumPy, unless the result is traced. It answers in the result's own kind."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.quietly = compute, hashing_once(np.errstate(all="ignore")(compute))
        self.name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, result: Any, owner: type | None = None) -> T:
        if result is None:
            return self  # type: ignore[return-value]
        if result._place == TRACED:
            # A cached tracer could leak out of the caller's inner trace.
            with jax.default_matmul_precision("highest"):
                return result._form.deliver(self.compute(result._unrounded()))
        if result._place == DEVICE or result._single:
            return result._form.deliver(getattr(result._on_host, self.name))
        value = self.quietly(result)
        value = jax.tree.map(_read_only, value) if isinstance(value, Test) else _read_only(value)
        result.__dict__[self.name] = value
        return value


def _read_only(value: Any) -> Any:
    """A view, since what is kept must not change with what the caller does to it."""
    if isinstance(value, np.ndarray):
        value = value[()]
        if value.ndim:
            value.flags.writeable = False
    return value


def computed[T](method: Callable[..., T]) -> Callable[..., T]:
    """`derived`, for a method with arguments."""

    @hashing_once
    @wraps(method)
    def call(result: Any, *args: Any, **options: Any) -> T:
        with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
            if result._place == DEVICE or result._single:
                worker = result._unrounded() if result._place == TRACED else result._on_host
                return result._form.deliver(method(worker, *args, **options))
            return method(result, *args, **options)

    return call
