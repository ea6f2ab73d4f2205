"""`save` and `load`, and the state that `pickle` and `copy` share with them.

The modules that do the work are imported when they are first needed, which keeps `import jaxstat` quick.
"""

from collections.abc import Mapping
from typing import Any

from jaxstat.errors import DataError
from jaxstat.files import read_path


def save(result: Any, path: Any, *, data: bool = True) -> None:
    """Write any result to one file, which holds plain arrays and JSON. A failure leaves an older file as it was.

    Args:
        data: False leaves out everything that has a value for each row. Estimates, tests, printing and prediction
            at new rows still work.
    """
    from jaxstat.storage.archive import write_archive
    from jaxstat.storage.state import Purpose, Writer
    from jaxstat.storage.tables import is_result

    if not is_result(result):
        hint = "; a pandas table has its own ways, such as to_csv" if hasattr(result, "to_csv") else ""
        raise DataError(f"save takes a jaxstat result and then a path; got a {type(result).__name__} first{hint}")
    if not isinstance(data, bool):
        raise DataError(f"data must be True or False; got {data!r}")
    path, writer = read_path(path, "path"), Writer(Purpose.FILE, data)
    write_archive(path, writer.document(result), writer.arrays)


def load(path: Any, *, functions: Mapping[str, Any] | None = None) -> Any:
    """Read a result that `save` wrote. Nothing that the file names is imported or run until you predict from a formula.

    Args:
        functions: Your functions that the result held, each by its own name or by its role, such as "loglik".
            Without one, the stored numbers still work, and what needs the function says which name to pass.
    """
    from jaxstat.storage.archive import MALFORMED, damaged, read_archive
    from jaxstat.storage.functions import match_functions
    from jaxstat.storage.state import Reader
    from jaxstat.storage.tables import is_result

    if not isinstance(functions, Mapping | None):
        raise DataError("functions must be a dict from names to functions, such as {'loglik': f}")
    path = read_path(path, "path")
    document, arrays = read_archive(path)
    try:
        result = Reader(arrays, match_functions(document["functions"], functions or {})).read(document["result"])
        if not is_result(result):
            raise TypeError("it holds no result")
    except DataError:
        raise
    except MALFORMED as error:
        raise damaged(path, error) from error
    return result


def restore(document: dict[str, Any], arrays: dict[str, Any], pickled: list[Any]) -> Any:
    """Every pickle of a result calls this, so it keeps its path and its arguments."""
    from jaxstat.storage.archive import check_version
    from jaxstat.storage.functions import unpickle_functions
    from jaxstat.storage.state import Reader

    check_version(document, "the pickle")
    return Reader(arrays, unpickle_functions(document["functions"], pickled)).read(document["result"])
