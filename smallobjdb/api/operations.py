"""The `operation` decorator, which gives every method of `Archive` the same argument handling."""

import functools
import inspect
import io
import os
import tempfile
import unicodedata
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from smallobjdb.arguments import check_arguments
from smallobjdb.cancellation import cancellable, start_heartbeat
from smallobjdb.errors import Error, NotFoundError, UnreadableError, UsageError
from smallobjdb.items import spool_content
from smallobjdb.media.file_access import describe_file_error
from smallobjdb.media.file_types import VIDEO_FILE_TYPES, detect_file_type
from smallobjdb.progress import HEARTBEAT_PHASE
from smallobjdb.threads import limit_blas_threads

if TYPE_CHECKING:
    from smallobjdb.api.context import ArchiveContext


def operation[**P, T](name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declare the implementation of `Archive.<name>`, whose first parameter is the `ArchiveContext`.

    The decorator applies `timeout` and `cancel`, limits BLAS to one thread and validates the arguments. It replaces an
    object's name by its id, and an open file or a video's bytes by the path of a temporary copy.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        function.__name__, function.__qualname__ = name, f"Archive.{name}"  # Errors and `help` show the public name.
        checked_function: Callable[..., T] = check_arguments(function)
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
        # The last name also stands for the rest of `*objects`.
        positional_names = [parameter.name for parameter in parameters if parameter.kind <= parameter.VAR_POSITIONAL][
            1:
        ]
        object_parameters = ("id",) if name == "object" else ("object", "objects")

        @functools.wraps(function)
        def run_operation(context: ArchiveContext, /, *arguments: Any, **keywords: Any) -> T:
            start_heartbeat(lambda seconds: context.progress_callback(HEARTBEAT_PHASE, seconds, None))
            with limit_blas_threads(), ExitStack() as stack:

                def convert_argument(parameter: str, value: Any) -> Any:
                    if parameter in object_parameters:
                        return _resolve_names(context, value)
                    if parameter in ("image", "clip") and _is_encoded(value):
                        return stack.enter_context(_open_content(parameter, value))
                    return value

                names = positional_names + (positional_names[-1:] or [""]) * len(arguments)
                converted_keywords = {key: convert_argument(key, value) for key, value in keywords.items()}
                converted_arguments = map(convert_argument, names, arguments, strict=False)
                return checked_function(context, *converted_arguments, **converted_keywords)

        return cast(Callable[P, T], cancellable(run_operation))

    return decorate


def _resolve_names(context: ArchiveContext, value: Any) -> Any:
    if isinstance(value, str):
        return _find_object_id(context, value)
    if isinstance(value, Iterable) and not isinstance(value, bytes) and getattr(value, "ndim", 1) != 0:
        return [_resolve_names(context, element) for element in value]
    return value


def _find_object_id(context: ArchiveContext, name: str) -> int:
    """Prefer an exact match to one that ignores case and Unicode form. Hidden objects count."""
    from smallobjdb.catalog.listing import list_object_views

    with context.shards.read() as view:
        names = {entry.id: entry.name for entry in list_object_views(view) if entry.name is not None}
    ids = [key for key in names if names[key] == name] or [
        key for key in names if _fold_name(names[key]) == _fold_name(name)
    ]
    if not ids:
        raise NotFoundError(f"There is no object named {name!r}; `objects` lists them.")
    if len(ids) > 1:
        raise UsageError(f"The objects {', '.join(map(str, sorted(ids)))} are all named {name!r}; pass one id.")
    return ids[0]


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _is_encoded(value: object) -> bool:
    return isinstance(value, (bytes, bytearray, memoryview)) or (
        hasattr(value, "read") and not isinstance(value, os.PathLike)
    )


@contextmanager
def _open_content(parameter: str, content: Any) -> Iterator[bytes | Path]:
    """Yield a picture's bytes, or the path of a temporary copy of a video, since FFmpeg's readers open a path."""
    if isinstance(content, io.TextIOBase):
        raise UsageError(f"{parameter} is a file opened in text mode; open it with mode 'rb'.")
    if parameter == "image" and not hasattr(content, "read") and not _is_video(io.BytesIO(content)):
        yield bytes(content)
        return
    with tempfile.TemporaryDirectory(prefix="smallobjdb-") as directory:
        try:
            path = spool_content(content, Path(directory, parameter))
        except (UnreadableError, OSError, ValueError) as error:
            raise UnreadableError(f"The {parameter} cannot be read: {describe_file_error(error)}.") from None
        try:
            yield path
        except Error as error:
            error.args = (str(error).replace(str(path), f"The {parameter}"),)
            raise


def _is_video(file: io.BytesIO) -> bool:
    with suppress(UnreadableError):
        return detect_file_type(file) in VIDEO_FILE_TYPES
    return False
