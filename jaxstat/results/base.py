"""What makes a result an immutable pytree whose numbers are worked out when they are first asked for."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np

from jaxstat.backend import is_traced
from jaxstat.results.tables import Summary

T = TypeVar("T")

HOST, DEVICE, TRACED = range(3)


class Result:
    """Subclasses are built as `cls(static, arrays)`, with `static` hashable and `arrays` a pytree."""

    _static: Any
    _arrays: Any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda self: ((self._arrays,), self._static), lambda s, a: cls(s, *a))

    def __init__(self, static: Any, arrays: Any) -> None:
        self.__dict__.update(_static=static, _arrays=arrays)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._static, self._arrays)

    @cached_property
    def _place(self) -> int:
        leaves = jax.tree.leaves(self._arrays)
        return TRACED if is_traced(*leaves) else DEVICE if any(isinstance(a, jax.Array) for a in leaves) else HOST

    @cached_property
    def _on_host(self) -> Self:
        return self if self._place == HOST else jax.tree.map(np.asarray, self)

    def _describe(self) -> Summary:
        raise NotImplementedError

    def summary(self) -> Summary:
        """The printed table; a notebook shows it as HTML."""
        return self._on_host._describe()

    def __repr__(self) -> str:
        return f"<traced {type(self).__name__}>" if self._place == TRACED else str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


class Deferred:
    """Further fits that only some members of a result need. They are made on demand, or when it is stored."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    @cached_property
    def value(self) -> Any:
        return self._compute()

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.value}


def to_device(values: T) -> T:
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, (np.ndarray, np.generic)) else a, values)


class derived(Generic[T]):
    """A property that is computed once, in NumPy, unless the result is traced. It answers in the result's own kind."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute
        self.name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, result: Any, owner: type | None = None) -> T:
        if result is None:
            return self  # type: ignore[return-value]
        if result._place == TRACED:
            # A cached tracer could leak out of the caller's inner trace.
            with jax.default_matmul_precision("highest"):
                return self.compute(result)
        if result._place == DEVICE:
            return to_device(getattr(result._on_host, self.name))
        with np.errstate(all="ignore"):
            value: Any = self.compute(result)
        if isinstance(value, np.ndarray):
            value = value[()]
            if value.ndim:
                value.flags.writeable = False
        result.__dict__[self.name] = value
        return value


def computed(method: Callable[..., T]) -> Callable[..., T]:
    """`derived`, for a method with arguments."""

    @wraps(method)
    def call(result: Any, *args: Any, **options: Any) -> T:
        with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
            if result._place == DEVICE:
                return to_device(method(result._on_host, *args, **options))
            return method(result, *args, **options)

    return call
