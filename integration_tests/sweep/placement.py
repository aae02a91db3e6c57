"""Where a case runs: on one device, or on a 2x2 mesh in one of two modes."""

import contextlib
import re

import numpy as np

from integration_tests.sweep.arrays import Weight

DEVICE_COUNT = 4
# Each mode, and the mesh axis that something must be sharded over for the mode to count.
MODES = {"batch": "batch", "feature": "model"}


def weight_axes(shape, mode):
    axes = [None] * len(shape)
    even = [dimension for dimension, size in enumerate(shape) if size % 2 == 0]
    if mode == "feature" and even:
        axes[even[-1]] = "model"
    return tuple(axes)


def input_axes(inputs, mode):
    """Returns the mesh axes of each of a case's inputs."""
    batch_sizes = {len(x) for x in inputs if x.ndim > 1 and not isinstance(x, Weight)}

    def axes_of(x):
        if isinstance(x, Weight) or x.ndim == 0:
            return weight_axes(x.shape, mode)
        # A vector is a row of features, unless it has one entry per example of another input.
        if x.ndim == 1 and mode == "feature" and len(x) not in batch_sizes:
            return weight_axes(x.shape, mode)
        return ("batch" if len(x) % 2 == 0 else None, *weight_axes(x.shape[1:], mode))

    return [axes_of(x) for x in inputs]


class OneDevice:
    """The truth: stock Keras. It notes which modes would have something to shard."""

    def __init__(self):
        self.shardable_modes = set()

    def scope(self):
        return contextlib.nullcontext()

    def place(self, inputs):
        for mode, axis in MODES.items():
            if any(axis in axes for axes in input_axes(inputs, mode)):
                self.shardable_modes.add(mode)
        return [np.asarray(x) for x in inputs]

    def move(self, layer):
        if any("model" in weight_axes(w.shape, "feature") for w in layer.weights):
            self.shardable_modes.add("feature")

    def check_weights(self, layer):
        pass

    def check_batches(self, shape):
        self.shardable_modes.add("batch")


class OnMesh:
    """Shards what it is given, and fails unless the backend reports the layout asked for."""

    def __init__(self, mode):
        # Imported here so that a one-device run involves nothing but Keras.
        import keras_dist

        self._kd = keras_dist
        self._mode = mode
        self._mesh = keras_dist.DeviceMesh((2, 2), ("batch", "model"))
        self._distribution = keras_dist.DataParallel(self._mesh, batch_dim_name="batch")
        self._axes_seen = set()

    @property
    def sharded_something(self):
        return MODES[self._mode] in self._axes_seen

    def scope(self):
        return self._distribution.scope()

    def place(self, inputs):
        tensors = []
        for x, axes in zip(inputs, input_axes(inputs, self._mode), strict=True):
            layout = self._kd.TensorLayout(axes, self._mesh)
            tensors.append(self._kd.distribute_tensor(np.asarray(x), layout))
            self._expect(self._kd.get_layout(tensors[-1]), axes, f"An input of shape {x.shape}")
        return tensors

    def move(self, layer):
        if self._mode == "feature":
            layout_map = self._kd.LayoutMap(self._mesh)
            for path, shape in {w.path: w.shape for w in layer.weights if w.shape}.items():
                layout_map[re.escape(path)] = weight_axes(shape, self._mode)
            self._distribution = self._kd.ModelParallel(
                self._mesh, layout_map, batch_dim_name="batch"
            )
        self._kd.distribute(layer, self._distribution)

    def check_weights(self, layer):
        for w in layer.weights:
            self._expect(self._kd.get_layout(w), weight_axes(w.shape, self._mode), w.path)

    def check_batches(self, shape):
        """For `fit`, which places its batches itself."""
        axes = ("batch", *[None] * (len(shape) - 1))
        self._expect(self._distribution.get_data_layout(shape), axes, "The batch")

    def _expect(self, layout, axes, description):
        if tuple(layout.axes) != axes:
            raise AssertionError(f"{description} has axes {layout.axes}, not {axes}.")
        self._axes_seen.update(axes)
