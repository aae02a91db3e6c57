"""Calling tokamax, Google's library of kernels. It is optional, and slow to import."""

import contextlib
import functools
import importlib
import logging
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax

from keras_dist.core.types import Device


@functools.cache
def version() -> tuple[int, ...]:
    """Returns tokamax's version, or () if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("tokamax"))[:3]))
    except metadata.PackageNotFoundError:
        return ()


def import_ahead() -> None:
    """tokamax adds to the keys of JAX's caches, so a step that imported it would compile twice."""
    if version() > (0, 0, 12):
        with contextlib.suppress(ImportError):  # A kernel's trial reports that.
            internal("config")


def internal(module: str) -> Any:
    return importlib.import_module(f"tokamax._src.{module}")


@contextlib.contextmanager
def tracing_for(device: Device) -> Iterator[None]:
    """Makes tokamax pick kernels for `device`, and mutes its warnings on untuned shapes."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Autotuning cache miss")

    from absl import flags  # noqa: PLC0415  Keras depends on it.

    if not flags.FLAGS.is_parsed():  # Or else version 0.0.12 refuses the user's own arguments.
        flags.FLAGS.mark_as_parsed()
    logger = logging.getLogger("absl")
    logger.addFilter(is_news)
    try:
        with jax.default_device(device):
            yield
    finally:
        logger.removeFilter(is_news)
