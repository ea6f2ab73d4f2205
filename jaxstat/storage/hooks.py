"""What `import jaxstat` sets up: `pickle` and `copy` for every result, and the paths that old pickles name."""

from typing import Any

from jaxstat.families import Family
from jaxstat.inference.estimate import Test
from jaxstat.inference.manova import MultivariateTest
from jaxstat.results.base import Result
from jaxstat.storage.migration import PATHS
from jaxstat.storage.old_paths import serve


def install_hooks() -> None:
    """The classes lie in lower layers, and so cannot import their own tables."""
    for cls in (Result, Test, MultivariateTest, Family):
        for name, method in (("__reduce__", _reduce), ("__copy__", _copy), ("__deepcopy__", _deep_copy)):
            setattr(cls, name, method)
    serve(PATHS)


def _reduce(result: Any) -> tuple[Any, ...]:
    from jaxstat.storage.state import reduce

    return reduce(result)


def _copy(result: Any) -> Any:
    from jaxstat.storage.state import copy

    return copy(result, deep=False)


def _deep_copy(result: Any, memo: dict) -> Any:
    from jaxstat.storage.state import copy

    return copy(result, deep=True)
