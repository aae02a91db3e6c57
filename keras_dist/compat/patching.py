"""Installing the table of patches, all or none, and taking it back."""

import contextlib
import functools
import importlib
import inspect
import logging
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from keras_dist.compat.lookup import unsupported_keras
from keras_dist.core.types import Function, unchanged

Targets: TypeAlias = str | Sequence[str] | Callable[[], Iterable[tuple[object, str]]]
"""Each is "module:attribute". A function finds owners and names among what is loaded by now."""

_ABSENT = object()
_SIGNS_OF_CHANGE = (AttributeError, ImportError, LookupError, TypeError)
"""What a wrapper raises when its target takes or holds other things than it was written for."""
_logger = logging.getLogger("keras_dist")


class Patch(NamedTuple):
    targets: Targets
    wrapper: Function
    """Takes the original function, and then its arguments."""
    reason: str
    when: Callable[[], object] = lambda: True
    """Until it is true, the row waits for a later `install`."""
    action: Literal["wrap", "replace", "add"] = "wrap"
    """To replace, `wrapper` makes a new value from the old. To add, it makes one from the name."""
    optional: int | None = None
    """For a workaround, which a job can do without: the logging level at which it steps aside.

    It does so if its target is missing or has changed. The target must be safe to call again.
    """


class _State:
    lock = threading.RLock()
    is_installed = False
    made: ClassVar[set[tuple[object, str, Function]]] = set()
    replaced: ClassVar[list[tuple[object, str, object]]] = []


def rows() -> Sequence[Patch]:
    # The table names code of every layer, so it is the one import that points upwards.
    return importlib.import_module("keras_dist.patches.table").PATCHES


def ensure_installed() -> None:
    if not _State.is_installed:
        install()


def install() -> None:
    """Applies the rows that are due. If one of their targets is missing, nothing changes."""
    with _State.lock:
        pending: dict[tuple[object, str], object] = {}
        made = set()
        wrap = functools.cache(wrapped)  # A function that has several names stays one function.
        for patch in (row for row in rows() if row.when()):
            for owner, name in _found(patch):
                if (owner, name, patch.wrapper) in _State.made:
                    continue
                made.add((owner, name, patch.wrapper))
                old: Any = pending.get((owner, name)) or getattr(owner, name, _ABSENT)
                if patch.action == "add":
                    pending[owner, name] = patch.wrapper(name) if old is _ABSENT else old
                elif patch.action == "replace":
                    pending[owner, name] = _guarded(patch, unchanged)(old)
                elif patch.optional is None:
                    pending[owner, name] = wrap(old, patch.wrapper)
                else:
                    pending[owner, name] = wrapped(old, _guarded(patch, operator.call))
        for (owner, name), value in pending.items():
            _State.replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)
        _State.made |= made
        _State.is_installed = True


def _found(patch: Patch) -> list[tuple[object, str]]:
    try:
        return list(dict.fromkeys(places_of(patch)))  # Or one would be wrapped many times.
    except ImportError as error:
        if patch.optional is None:
            raise
        _step_aside(patch.optional, patch.reason, repr(error.__cause__))
        return []


def _guarded(patch: Patch, fallback: Function) -> Function:
    """The row's wrapper. If an optional one trips over its target, `fallback` is called instead."""
    if (level := patch.optional) is None:
        return patch.wrapper

    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            return patch.wrapper(*args, **kwargs)
        except _SIGNS_OF_CHANGE as error:
            cause = repr(error)
        result = fallback(*args, **kwargs)  # If the caller is at fault, this raises too.
        _step_aside(level, patch.reason, cause)
        return result

    return wrapper


@functools.cache
def _step_aside(level: int, reason: str, cause: str) -> None:
    _logger.log(level, "A workaround is off, as its target has changed (%s): %s", cause, reason)


def uninstall() -> None:
    """Leaves every package as it was before the first `install`."""
    with _State.lock:
        while _State.replaced:
            owner, name, old = _State.replaced.pop()
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
        _State.made.clear()
        _State.is_installed = False


def places_of(patch: Patch) -> Iterator[tuple[object, str]]:
    """The owner and the name of each of a row's targets."""
    if callable(patch.targets):
        yield from patch.targets()
        return
    for target in [patch.targets] if isinstance(patch.targets, str) else patch.targets:
        module, _, path = target.partition(":")
        holder, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{holder}")
            if patch.action != "add":
                getattr(owner, name)
        except (ImportError, AttributeError) as error:
            raise _missing(module, path) from error
        yield owner, name


def _missing(module: str, path: str) -> ImportError:
    package = module.partition(".")[0]
    if package == "keras":
        return unsupported_keras(f"{module}.{path}")
    return ImportError(
        f"keras-dist needs {module}.{path}, which this version of {package} does not have. "
        f"Install one that it supports: pip install 'keras-dist[{package}]'."
    )


def unwrapped(function: Any) -> Any:
    """Without our wrappers, and with anyone else's."""
    while getattr(function, "__globals__", None) is globals():
        function = function.__wrapped__
    return function


def wrapped(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    # Keras reads constructors' arguments with `getfullargspec`, which does not look through.
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        vars(patched)["__signature__"] = inspect.signature(original)
    # Autograph would rewrite this, and through it Keras's code that it otherwise leaves alone.
    vars(patched)["autograph_info__"] = None
    return patched
