"""Installs a table of patches, all or none. Each target gets one wrapper for all of its rows."""

import contextlib
import functools
import inspect
import logging
import operator
import pkgutil
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from keras_dist.compat.lookup import unsupported_keras
from keras_dist.compat.patch import WRAPPER, Patch, not_for_autograph
from keras_dist.core.types import Function, unchanged
from keras_dist.runtime.activation import patches

_ABSENT = object()
_SIGNS_OF_CHANGE = (AttributeError, ImportError, LookupError, TypeError)
"""What an interceptor raises when its target takes or holds other things than it expects."""
_logger = logging.getLogger("keras_dist")
_lock = threading.RLock()
_done: set[Patch] = set()
_originals: dict[tuple[object, str], object] = {}
chains: dict[tuple[object, str], "Chain"] = {}
"""For each owner and name that a row has been applied to, all such rows."""


class Chain:
    """The rows of one target, from the outermost to the innermost."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.set_rows([])

    def set_rows(self, rows: list[Patch]) -> None:
        self._tests = [row.applies for row in rows if row.applies]
        self.rows, self._composed = rows, functools.cache(self._compose)

    def _compose(self, *outcomes: bool) -> Function:
        call, remaining = self._original, list(outcomes)
        for row in reversed(self.rows):
            if row.action == "wrap" and (row.applies is None or remaining.pop()):
                interceptor = _past_unknown_arguments(_guarded(row, operator.call), call, row)
                call = functools.wraps(self._original)(functools.partial(interceptor, call))
        return call

    @functools.cached_property
    def wrapper(self) -> Function:
        @functools.wraps(self._original)
        def dispatch(*args: object, **kwargs: object) -> object:
            outcomes = (
                [bool(args and applies(args[0])) for applies in self._tests] if self._tests else ()
            )
            return self._composed(*outcomes)(*args, **kwargs)

        # Keras reads constructors' arguments with `getfullargspec`, which ignores `__wrapped__`.
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            vars(dispatch)["__signature__"] = inspect.signature(self._original)
        vars(dispatch)[WRAPPER] = dispatch
        return not_for_autograph(dispatch)  # It would reach Keras's code through this.


def install(table: Sequence[Patch]) -> None:
    """Applies the rows that are due. If a target is missing or has changed, nothing is applied."""
    with _lock:
        due = [row for row in table if row not in _done and row.when()]
        found = [(row, place) for row in due for place in _found(row)]
        shared: dict[tuple[int, Patch], Chain] = {}  # A function with several names stays one.
        for row, (owner, name) in found:
            old = getattr(owner, name, _ABSENT)
            if is_new := (owner, name) not in chains:
                _originals[owner, name] = vars(owner).get(name, _ABSENT)
                chains[owner, name] = shared.setdefault((id(old), row), Chain(old))
            chain = chains[owner, name]
            if is_new and row.action == "wrap":
                setattr(owner, name, chain.wrapper)
            elif is_new and row.action == "replace":
                setattr(owner, name, _guarded(row, unchanged)(old))
            elif is_new and old is _ABSENT:
                setattr(owner, name, row.interceptor(name))
            if row not in chain.rows:
                chain.set_rows([each for each in table if each is row or each in chain.rows])
        _done.update(row for row in due if not callable(row.targets))
        patches.are_installed = True


def uninstall() -> None:
    """Leaves every package as it was before the first `install`."""
    with _lock:
        for (owner, name), old in _originals.items():
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
        for record in (_originals, chains, _done):
            record.clear()
        patches.are_installed = False


def places_of(row: Patch) -> Iterator[tuple[object, str]]:
    """Yields the owner and the name of each of a row's targets, once its signature is checked."""
    if callable(row.targets):
        yield from row.targets()
        return
    for target in [row.targets] if isinstance(row.targets, str) else row.targets:
        path, bracket, parameters = target.removesuffix(")").partition("(")
        module, _, attribute = path.partition(":")
        holder, _, name = attribute.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{holder}")
            found: Any = None if row.action == "add" else getattr(owner, name)
            if bracket:
                _check_signature(found, parameters.replace(",", " ").split())
        except (ImportError, AttributeError, TypeError) as error:
            raise _missing(target.replace(":", ".")) from error
        yield owner, name


def _check_signature(function: Function, expected: list[str]) -> None:
    """Further parameters may follow, and another package's wrapper may hide them all."""
    signature = inspect.signature(function)
    for name, own in zip(expected, [*signature.parameters.values(), None], strict=False):
        if own is not None and own.kind is own.VAR_POSITIONAL:
            return
        if own is None or own.name != name:
            raise TypeError(f"{function.__name__} takes {signature}")


def _missing(target: str) -> ImportError:
    if (package := target.partition(".")[0]) == "keras":
        return unsupported_keras(target)
    return ImportError(
        f"keras-dist needs {target}, which this version of {package} does not have. "
        f"Install one that it supports: pip install 'keras-dist[{package}]'."
    )


def _found(row: Patch) -> list[tuple[object, str]]:
    try:
        return list(places_of(row))
    except ImportError as error:
        if row.optional is None:
            raise
        _step_aside(row.optional, row.reason, repr(error.__cause__))
        return []


def _past_unknown_arguments(interceptor: Function, target: Function, row: Patch) -> Function:
    """A newer target may take more than the interceptor knows. Such a call goes straight to it."""

    def takes(*args: object, **kwargs: object) -> bool:
        with contextlib.suppress(TypeError):
            return bool(inspect.signature(row.interceptor).bind(None, *args, **kwargs))
        return False

    def tolerant(call: Function, /, *args: object, **kwargs: object) -> object:
        if takes(*args, **kwargs):
            return interceptor(call, *args, **kwargs)
        result = call(*args, **kwargs)  # If the caller is at fault, this raises.
        _step_aside(row.optional or logging.WARNING, row.reason, "an unknown argument")
        return result

    try:
        kinds = {name: x.kind for name, x in inspect.signature(target).parameters.items()}
    except ValueError:
        return interceptor
    named = {name: None for name, kind in kinds.items() if kind >= inspect.Parameter.KEYWORD_ONLY}
    return interceptor if takes(*[None] * (len(kinds) - len(named)), **named) else tolerant


def _guarded(row: Patch, fallback: Function) -> Function:
    """Returns the row's interceptor. If a workaround trips over its target, `fallback` runs."""
    if (level := row.optional) is None:
        return row.interceptor

    def interceptor(*args: object, **kwargs: object) -> object:
        try:
            return row.interceptor(*args, **kwargs)
        except _SIGNS_OF_CHANGE as error:
            cause = repr(error)
        result = fallback(*args, **kwargs)  # If the caller is at fault, this raises too.
        _step_aside(level, row.reason, cause)
        return result

    return interceptor


@functools.cache
def _step_aside(level: int, reason: str, cause: str) -> None:
    _logger.log(level, "A patch is off, as its target has changed (%s). Its job: %s", cause, reason)
