"""Padding for variables that their mesh axes do not divide evenly."""

import math
from collections.abc import Sequence

import numpy as np

from keras_dist.core.derived_specs import spread
from keras_dist.core.mesh import Box, Mesh
from keras_dist.core.spec import Axes, Spec, replace, used_axes

MOST_PADDING = 0.25
LITTLE_PADDING = 0.02
"""The share below which padding is worth any communication that it saves."""


def padding_share(mesh: Mesh, shape: Sequence[int], spec: Spec) -> float:
    """Returns the share of the stored array that is padding."""
    stored = math.prod(mesh.padded_shape(shape, spec))
    return (stored - math.prod(shape)) / stored if stored else 0


def fit_padded(mesh: Mesh, shape: Sequence[int], spec: Spec) -> Spec:
    """Returns `spec`, without its uneven axes if they would need too much padding."""
    is_worth_it = math.prod(shape) and padding_share(mesh, shape, spec) <= MOST_PADDING
    return spec if is_worth_it else mesh.fit(shape, spec)


def spread_padded(mesh: Mesh, shape: Sequence[int], spec: Spec, axes: Axes) -> Spec:
    """Adds `axes` to `spec`: where they divide evenly, or else where they need least padding."""
    spec = spread(mesh, shape, spec, axes)
    missing = tuple(name for name in axes if name not in used_axes(spec) and mesh.sizes[name] > 1)
    options = [replace(spec, dim, own + missing) for dim, own in enumerate(spec)]
    best = min(options, key=lambda option: padding_share(mesh, shape, option), default=spec)
    return best if fit_padded(mesh, shape, best) == best else spec


def corner(shape: Sequence[int]) -> Box:
    """Returns the slices of a padded array that hold the real values."""
    return tuple(map(slice, shape))


def padded_copy(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    result = np.zeros_like(array, shape=shape)
    result[corner(np.shape(array))] = array
    return result
