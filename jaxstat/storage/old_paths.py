"""Answering `pickle.load` at the paths that an older release's classes had, whatever lies there now.

A pickle imports a module, looks up a name, and then calls it or fills a new instance. So:

- a module that has gone is made up, and a name that has gone gets a stand-in that keeps what it is given;
- a class that is still there is left alone if it can carry the old fields, which are then read by their old order;
- otherwise it is intercepted. Users never call these constructors, so a call from outside jaxstat is a pickle's.

This is imported with jaxstat, so it imports nothing else of it.
"""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

TUPLE, STATE, CALL = "tuple", "state", "call"
"""How a pickle gives an object its fields: by position to `__new__`, by name to `__dict__`, or in a call."""

_OWN_UNPICKLER = "jaxstat.storage.migration"
"""It opens the pickles of users' functions that lie inside an old pickle."""


class Old(NamedTuple):
    how: str
    fields: str = ""
    """Their names, in the order that they had."""
    convert: Callable[..., Any] | None = None
    """From the fields, as keywords, to today's object. Without it they are kept, for whatever holds them to read."""
    methods: str = ""
    """Those that pickles hold as bound methods, which must be found."""

    def named(self, values: tuple) -> dict[str, Any]:
        return dict(zip(self.fields.split(), values, strict=False))

    def is_given(self, arguments: tuple, options: dict) -> bool:
        """Whether a pickle made this call of the function that asks."""
        if options or len(arguments) != (0 if self.how == STATE else len(self.fields.split())):
            return False
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return caller == _OWN_UNPICKLER or not caller.startswith("jaxstat.")


def serve(paths: Mapping[str, Mapping[str, Old]]) -> None:
    """`paths` has each old module, and in it each old name."""
    for module in paths.keys() & sys.modules.keys():
        _adopt(sys.modules[module], paths[module])
    sys.meta_path.insert(0, _Finder(paths))


class _Finder:
    """For the modules that are imported later, or that have gone."""

    def __init__(self, paths: Mapping[str, Mapping[str, Old]]) -> None:
        self._paths = paths
        self._packages = {module.rpartition(".")[0] for module in paths}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._paths and name not in self._packages:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self, is_package=name in self._packages)  # type: ignore[arg-type]
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self.exec_module(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _adopt(module, self._paths.get(module.__name__, {}))


def _adopt(module: ModuleType, names: Mapping[str, Old]) -> None:
    for name, old in names.items():
        live = vars(module).get(name)
        if live is None:
            setattr(module, name, _stand_in(name, old))
        elif not isinstance(live, type):
            setattr(module, name, _intercepted_function(live, old))
        elif old.how == CALL and not issubclass(live, tuple):
            _intercept_init(live, old)
        elif not _can_carry(live, old):
            _intercept_new(live, _stand_in(name, old), old)
        for method in old.methods.split():
            if not hasattr(getattr(module, name), method):
                setattr(getattr(module, name), method, lambda self: None)


def _can_carry(live: Any, old: Old) -> bool:
    if old.how == STATE:
        return not issubclass(live, tuple) and "__slots__" not in vars(live) and not hasattr(live, "__setstate__")
    if old.how == CALL or not issubclass(live, tuple):
        return False
    return len(live._fields) - len(live._field_defaults) <= len(old.fields.split()) <= len(live._fields)


def _become(instance: Any, other: Any) -> None:
    object.__setattr__(instance, "__class__", type(other))
    vars(instance).update(vars(other))


def _stand_in(name: str, old: Old) -> type:
    def new(cls: type, *arguments: Any) -> Any:
        if old.convert is not None and old.how != STATE:
            return old.convert(**old.named(arguments))
        instance: Any = object.__new__(cls)
        vars(instance).update(old.named(arguments))
        return instance

    def set_state(instance: Any, state: dict[str, Any]) -> None:
        if old.convert is None:
            vars(instance).update(state)
        else:
            _become(instance, old.convert(**state))

    methods = dict.fromkeys(old.methods.split(), lambda self: None)
    return type(name, (), {"__new__": new, "__setstate__": set_state, **methods})


def _intercepted_function(live: Callable[..., Any], old: Old) -> Callable[..., Any]:
    stand_in = _stand_in(live.__name__, old)

    @wraps(live)
    def call(*arguments: Any, **options: Any) -> Any:
        return stand_in(*arguments) if old.is_given(arguments, options) else live(*arguments, **options)

    return call


def _intercept_init(live: Any, old: Old) -> None:
    original, convert = live.__init__, old.convert
    assert convert is not None

    @wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        if old.is_given(arguments, options) and type(self) is live:
            _become(self, convert(**old.named(arguments)))
        else:
            original(self, *arguments, **options)

    live.__init__ = init


def _intercept_new(live: Any, stand_in: type, old: Old) -> None:
    original = live.__new__

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        if old.is_given(arguments, options) and cls is live:
            return stand_in(*arguments)
        return original(cls) if original is object.__new__ else original(cls, *arguments, **options)

    live.__new__ = staticmethod(new)
