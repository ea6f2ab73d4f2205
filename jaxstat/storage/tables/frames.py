"""Frames, and how a formula codes them. This is imported only for a result that came from one."""

from collections.abc import Mapping, Sized
from importlib import import_module
from types import ModuleType
from typing import Any

from jaxstat.data.coding import Coding, Witness
from jaxstat.data.columns import Column
from jaxstat.data.formula import Term, Variable
from jaxstat.data.frames import Frame
from jaxstat.data.materialize import Block, Part
from jaxstat.data.operands import ColumnType
from jaxstat.data.terms import Terms
from jaxstat.storage.functions import Absent, PlainOrSupplied, Supplied
from jaxstat.storage.kinds import Fields, Kind, fields_of, pictured, put_together, same_names
from jaxstat.storage.tables.values import read_zone, write_zone

_CODING = same_names(
    Coding,
    "names intercept columns in_days times variables levels types learnt lagged pooled grouped context witnesses",
    blocks="terms",
)
_COLUMN_TYPE = same_names(ColumnType, "categories ordered zone", kind="type")


class LateModule(ModuleType):
    """A module that a formula names. It is imported when the formula is evaluated, and not when it is loaded."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


class AbsentValue(Absent):
    """A formula may use an object of the caller's in any way."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self.refuse()

    def __getitem__(self, key: Any) -> Any:
        raise self.refuse()


def _has_columns(value: Any) -> bool:
    """A dict of columns may be the caller's data, of which a file must hold only what the model read."""
    return isinstance(value, Mapping) and any(isinstance(v, Sized) and not isinstance(v, str) for v in value.values())


def _write_coding(coding: Coding) -> Fields:
    context = {
        name: Supplied(name, value) if _has_columns(value) else PlainOrSupplied(name, value)
        for name, value in coding.context.items()
    }
    return fields_of(_CODING, coding) | {"context": context}


def _coding_for_file(coding: Coding, keeps_rows: bool) -> Fields:
    """A function that was read from a module comes back with that module. Witnesses are some of the fit's rows."""
    context = _write_coding(coding)["context"]
    kept = {name: entry for name, entry in context.items() if not ("." in name and callable(entry.value))}
    return {"context": kept} if keeps_rows else {"context": kept, "witnesses": ()}


def _read_coding(context: dict[str, Any], **fields: Any) -> Coding:
    absent = {name: value for name, value in context.items() if isinstance(value, Absent)}
    context |= {name: AbsentValue(value.role, value.name, value.is_foreign) for name, value in absent.items()}
    return put_together(_CODING, fields | {"context": context})


def _write_frame(frame: Frame) -> Fields:
    """The columns that the model read, and not those that a later call asked for."""
    later = frame._unread or {}
    return {"columns": tuple(c for name, c in frame._columns.items() if name not in later), "length": frame._length}


def _read_frame(columns: tuple[Column, ...], length: int | None) -> Frame:
    frame = Frame(None, [column.name for column in columns], length)
    frame._columns.update((column.name, column) for column in columns)
    return frame


KINDS = (
    Kind("coding", Coding, _write_coding, _read_coding, _coding_for_file, is_shared=True),
    pictured("variable", same_names(Variable, "name code")),
    pictured("term", same_names(Block, "products", term=same_names(Term, "name variables scale"))),
    pictured("part", same_names(Part, "variable positions contrasts")),
    Kind(
        "column_type",
        ColumnType,
        lambda own: fields_of(_COLUMN_TYPE, own) | {"zone": write_zone(own.zone)},
        lambda zone, **fields: put_together(_COLUMN_TYPE, fields | {"zone": read_zone(zone)}),
    ),
    pictured("witness", same_names(Witness, "variable columns table")),
    Kind("module", ModuleType, lambda module: {"name": module.__name__}, LateModule, has_subclasses=True),
    Kind("frame", Frame, _write_frame, _read_frame),
    pictured("column", same_names(Column, "name values missing is_text originals")),
    pictured("terms", same_names(Terms, "names widths intercept margins")),
)
