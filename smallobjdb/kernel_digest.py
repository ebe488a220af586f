"""A digest of everything that determines a kernel's machine code, and of nothing else.

Comments, the text of docstrings, line numbers, file paths and the names of local variables are left out.
"""

import ast
import enum
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import llvmlite
import numba
import numpy as np
import xxhash
from numba.extending import is_jitted

# The code of these packages is identified by their versions.
_VERSIONED_PACKAGES = sys.stdlib_module_names | {"numba", "numpy", "llvmlite"}
_VERSIONS = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)


def compute_digest(*values: Any) -> str:
    """Hash `values` with the functions, constants and numba types that are reachable from them."""
    tokens = _serialize_value((_VERSIONS, values), {})
    return xxhash.xxh3_128_hexdigest("\n".join(tokens).encode())


def _serialize_value(value: Any, visited: dict[Any, int]) -> Iterator[str]:
    """`visited` maps each function or module that was already serialized to its index, which ends cycles."""
    yield type(value).__name__
    children: Any = ()
    if is_jitted(value):
        children = [value.targetoptions]
        yield from _serialize_function(cast(FunctionType, value.py_func), visited)
    elif isinstance(value, CodeType):
        has_docstring = bool(value.co_flags & inspect.CO_HAS_DOCSTRING)
        parameters = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        yield f"{value.co_qualname} {parameters} {value.co_names} {(value.co_code + value.co_exceptiontable).hex()}"
        children = value.co_consts[has_docstring:]
    elif isinstance(value, numba.types.Dispatcher):
        children = [value.dispatcher]
    elif isinstance(value, numba.types.Type):
        yield str(value)  # This omits the field names of named tuples, whose classes are in `key`.
        key = value.key if isinstance(value.key, tuple) else (value.key,)
        children = [part for part in key if isinstance(part, type | tuple | numba.types.Type)]
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {value.strides} {xxhash.xxh3_128_hexdigest(value.tobytes())}"
    elif isinstance(value, tuple | list):
        children = [type(value), *value] if hasattr(value, "_fields") else value
    elif isinstance(value, dict):
        children = sorted(value.items(), key=lambda item: repr(item[0]))
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif hasattr(value, "__qualname__"):
        module_name = getattr(value, "__module__", None) or "builtins"
        yield f"{module_name}.{value.__qualname__}"
        if isinstance(value, enum.EnumType):
            yield repr(value.__members__)
        elif hasattr(value, "_fields"):
            children = [value._fields, value._field_defaults]
        elif module_name.partition(".")[0] not in _VERSIONED_PACKAGES:
            # An extension of numba. Its lowering is registered by top-level statements, so its whole module counts.
            yield _hash_module_syntax(module_name)
            if isinstance(function := inspect.unwrap(value), FunctionType):
                yield from _serialize_function(function, visited)
    else:
        yield repr(value)
    yield str(len(children))
    for child in children:
        yield from _serialize_value(child, visited)


def _serialize_function(function: FunctionType, visited: dict[Any, int]) -> Iterator[str]:
    if function in visited:
        yield str(visited[function])
        return
    visited[function] = len(visited)
    names = dict.fromkeys(_list_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = set()
    for value in values:  # The loop appends the attributes that the code may read from modules.
        is_new_module = isinstance(value, ModuleType) and value not in modules
        if is_new_module and value.__name__.partition(".")[0] not in _VERSIONED_PACKAGES:
            modules.add(value)
            values.extend(vars(value)[name] for name in names if name in vars(value))
    parts = (function.__module__, function.__code__, function.__defaults__, function.__kwdefaults__, values)
    yield from _serialize_value(parts, visited)


def _list_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


@functools.cache
def _hash_module_syntax(module_name: str) -> str:
    tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    scopes: list[Any] = [tree]
    for scope in scopes:
        scope.body = [
            node for node in scope.body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        ]
        scopes.extend(node for node in scope.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return xxhash.xxh3_128_hexdigest(ast.dump(tree).encode())
