"""Runtime validation of arguments. A failure is a `UsageError` that names the parameter, its type and the value."""

import functools
import inspect
import numbers
import reprlib
import types
import typing
from annotationlib import Format
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from smallobjdb.errors import UsageError

_MAX_ROWS = 1 << 60  # Larger than any list, and small enough for `islice`.


@dataclass(frozen=True)
class PageRange:
    """A validated `limit` and `offset`. Construct it before the query, so that invalid values fail early."""

    limit: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UsageError(f"limit must be at least 1, got {self.limit}.")
        if self.offset < 0:
            raise UsageError(f"offset must be at least 0, got {self.offset}.")

    @property
    def stop(self) -> int | None:
        """The number of rows needed to fill the page, or None if there is no limit."""
        return None if self.limit is None else min(self.offset + self.limit, _MAX_ROWS)

    @property
    def slice(self) -> slice:
        """The page as a slice of the full result."""
        return slice(min(self.offset, _MAX_ROWS), self.stop)

    def paginate[T](self, rows: Iterable[T]) -> Iterator[T]:
        """Iterate over the page's rows, consuming none beyond its end."""
        return islice(rows, self.slice.start, self.stop)


# A return type may be imported only for type checking.
_get_signature = functools.cache(functools.partial(inspect.signature, annotation_format=Format.FORWARDREF))

# numpy scalars are accepted as numbers, and any collection type in place of another.
_ACCEPTED_TYPES: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, bytes: (bytes, bytearray, memoryview)}
_COLLECTIONS = (tuple, list, set, abc.Iterable, abc.Sequence, abc.Collection)


def check_arguments[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Validate each call against the function's signature and annotations. Value ranges are not checked."""

    @functools.wraps(function)
    def check_and_call(*arguments: P.args, **keywords: P.kwargs) -> T:
        signature = _get_signature(function)
        function_name = function.__qualname__.removesuffix(".__init__").split(".")[-1]
        try:
            bound_arguments = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise UsageError(f"Invalid call of {function_name}(): {error}.") from None
        for name, value in bound_arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                _check_keywords(function_name, value, parameter.annotation)
            else:
                for element in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
                    check_type(function_name, name, element, parameter.annotation)
        return function(*arguments, **keywords)

    return check_and_call


def _check_keywords(function_name: str, keywords: dict[str, Any], annotation: Any) -> None:
    if typing.get_origin(annotation) is typing.Unpack:
        annotations = typing.get_args(annotation)[0].__annotations__
        for name, value in keywords.items():
            if name not in annotations:
                raise UsageError(f"{function_name}() has no option {name!r}; its options are {', '.join(annotations)}.")
            check_type(function_name, name, value, annotations[name])


def check_type(function_name: str, name: str, value: object, annotation: Any) -> None:
    if not _is_instance(value, annotation):
        value_text = " ".join(reprlib.repr(value).split())
        raise UsageError(f"{name} of {function_name}() must be {_format_annotation(annotation)}, got {value_text}.")


def _split_annotation(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the annotation's origin type and its type arguments."""
    origin = typing.get_origin(annotation) or annotation
    if hasattr(origin, "__value__"):  # A `type` alias, such as numpy's NDArray.
        return _split_annotation(origin.__value__)
    origin = types.NoneType if origin is None else origin
    return origin, typing.get_args(annotation)


def _is_instance(value: Any, annotation: Any) -> bool:
    origin, type_arguments = _split_annotation(annotation)
    if origin is types.UnionType:
        return any(_is_instance(value, argument) for argument in type_arguments)
    if origin is typing.Literal:
        return any(isinstance(value, type(argument)) for argument in type_arguments)
    if origin is bool:
        return value is None or isinstance(value, numbers.Integral) or getattr(value, "shape", None) == ()
    if origin in _COLLECTIONS:
        if not isinstance(value, abc.Iterable) or getattr(value, "ndim", 1) == 0:
            return False
        if not (type_arguments and isinstance(value, abc.Sized)):  # An iterator can be consumed only once.
            return origin is abc.Iterable or isinstance(value, abc.Sized)
        if origin is tuple and type_arguments[-1] is not ...:
            return len(value) == len(type_arguments) and all(map(_is_instance, value, type_arguments, strict=False))
        # A custom iterable may load its elements lazily, so only built-in collections are inspected.
        is_in_memory = isinstance(value, (list, tuple, set, str, bytes)) or origin is not abc.Iterable
        return not is_in_memory or all(_is_instance(element, type_arguments[0]) for element in value)
    if origin is abc.Mapping and type_arguments:
        return isinstance(value, origin) and all(
            all(map(_is_instance, pair, type_arguments, strict=False)) for pair in value.items()
        )
    if origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type):
        return True
    if typing.is_protocol(origin):
        return all(hasattr(value, name) for name in typing.get_protocol_members(origin))
    return isinstance(value, _ACCEPTED_TYPES.get(origin, origin))


def _format_annotation(annotation: Any) -> str:
    """Format an annotation without module names, as in `Iterable[int] | None`."""
    origin, type_arguments = _split_annotation(annotation)
    if origin is typing.Literal:
        return " | ".join(map(repr, type_arguments))
    if origin is types.UnionType:
        return " | ".join(dict.fromkeys(map(_format_annotation, type_arguments)))
    name = {types.NoneType: "None", ...: "..."}.get(origin) or getattr(origin, "__name__", str(origin))
    if type_arguments and (origin in _COLLECTIONS or origin is abc.Mapping):
        return f"{name}[{', '.join(map(_format_annotation, type_arguments))}]"
    return name
