"""The structure of a pytree, such as `mle`'s parameters, as plain containers with a 0 for each leaf."""

from collections import OrderedDict, namedtuple
from functools import cache
from keyword import iskeyword
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from jaxstat.errors import DataError
from jaxstat.storage.functions import Absent, Supplied
from jaxstat.storage.kinds import Fields, Kind


class Node(tuple):
    """A container other than a dict, a list or a tuple: the name of its class, its children's keys, and those."""


class Structure(NamedTuple):
    treedef: Any
    role: str
    """Where it has classes of the user's own, an example of it is supplied under this name."""


def _write_structure(structure: Structure) -> Fields:
    treedef, role = structure
    example = treedef.unflatten([np.zeros(())] * treedef.num_leaves)
    outline = _outline(example)
    is_plain = not any(isinstance(leaf, Node) for leaf in jax.tree.leaves(outline))
    return {"outline": outline, "role": role, "example": None if is_plain else Supplied(role, example)}


def _read_structure(outline: Any, role: str, example: Any) -> Structure:
    stored: Any = jax.tree.structure(outline)
    if example is None or isinstance(example, Absent):
        return Structure(stored, role)
    # A list of numbers is one array.
    own: Any = jax.tree.structure(example, lambda node: isinstance(node, list) and np.isscalar(next(iter(node), None)))
    if own.num_leaves != stored.num_leaves:
        raise DataError(f"the pytree given for {role!r} has {own.num_leaves} leaves, and the fit's {stored.num_leaves}")
    return Structure(own, role)


def _outline(node: Any) -> Any:
    if isinstance(node, np.ndarray):
        return 0
    own: Any
    pairs, own = jax.tree.flatten_with_path(node, lambda child: child is not node)
    children = [_outline(child) for _, child in pairs]
    if node is None or type(node) in (dict, list, tuple):
        return own.unflatten(children)
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    by_attribute = all(isinstance(path[0], GetAttrKey) for path, _ in pairs)
    return Node((type(node).__name__, tuple(keys), by_attribute, tuple(children)))


def _write_node(node: Node) -> Fields:
    return dict(zip(("name", "keys", "by_attribute", "children"), node, strict=True))


def _read_node(name: str, keys: tuple[str, ...], by_attribute: bool, children: tuple) -> Any:
    """A stand-in whose children are reached as the original's were."""
    if by_attribute and all(key.isidentifier() and not iskeyword(key) and key[0] != "_" for key in keys):
        return _named_tuple(name, keys)(*children)
    is_sequence = keys == tuple(map(str, range(len(keys))))
    return children if is_sequence else OrderedDict(zip(keys, children, strict=True))


_named_tuple = cache(namedtuple)

KINDS = (
    Kind("structure", Structure, _write_structure, _read_structure, is_shared=True),
    Kind("node", Node, _write_node, _read_node),
)
