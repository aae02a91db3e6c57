"""The time and bytes of resharding. A layout has a `core.resharding` state for each mesh axis."""

from collections.abc import Sequence

import numpy as np

from keras_dist.core.chips import is_cpu, is_tpu
from keras_dist.core.hardware import LANES, Hardware
from keras_dist.core.resharding import PARTIAL, REPLICATED_AXIS, STEPS, Reshard

LAUNCH_SECONDS = 2e-6
"""The time to start a collective, whatever its size."""
# Passes over a tensor's bytes, read from the TPU compiler's cycles. An all-to-all between the two
# dimensions of a convolution's tiles must take every tile apart.
_PACKING_PASSES, _RETILING_PASSES = 4, 16
NEVER_HIDDEN = 0.2


class Network:
    def __init__(self, hardware: Hardware, sizes: Sequence[int], across: Sequence[int]) -> None:
        """`across` has, for each axis, the number of slices that it spans."""
        self.hardware = hardware
        self._sizes, self._across = np.array(sizes, int), across

    def _moves(
        self, nbytes: float, have: np.ndarray, want: np.ndarray, axis: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes and ring passes of one axis's collective, for each pair of layouts.

        All-gathers go from the first axis to the last and reductions from the last to the first, so
        that the slow first axis carries the least.
        """
        sizes = self._sizes

        def shards(flags: np.ndarray, part: slice) -> np.ndarray:
            return np.where(flags[:, part], sizes[part], 1).prod(-1)

        before, after = slice(axis), slice(axis + 1, None)
        now, then = have[:, axis, None], want[None, :, axis]
        gathered = nbytes / shards(have >= 0, after)[:, None] / shards(want >= 0, before)
        summed = nbytes / shards(have != REPLICATED_AXIS, after) / shards(have >= 0, before)
        steps = STEPS[now, then]
        span = np.where(now == PARTIAL, summed[:, None], gathered)
        # In an all-to-all each device sends only its own shard.
        span = np.where(steps == Reshard.ALL_TO_ALL, span / min(sizes[axis], 4), span)
        # Between slices the compiler has no reduce-scatter, and uses an all-reduce.
        twice_from = Reshard.REDUCE_SCATTER if self._across[axis] > 1 else Reshard.ALL_REDUCE
        return span, np.where(steps <= Reshard.SLICE, 0, np.where(steps >= twice_from, 2, 1))

    def seconds(self, nbytes: float, have: np.ndarray, want: np.ndarray) -> np.ndarray:
        """Returns the time to reshard each layout of `have` to each of `want`."""
        costs = np.zeros((len(have), len(want)))
        now, then = have[:, None], want[None]
        stays = (now == then) & (now >= 0)
        for axis, (size, across) in enumerate(zip(self._sizes, self._across, strict=True)):
            span, passes = self._moves(nbytes, have, want, axis)
            once = self.hardware.gather_seconds(span, size // across, across)
            costs += passes * once + (passes > 0) * LAUNCH_SECONDS
            # An axis that joins or leaves a dimension ahead of another one reorders its shards,
            # which compilers do with an all-gather.
            own, later = slice(axis, axis + 1), slice(axis + 1, None)
            meets = (now[..., later] == now[..., own]) | (now[..., later] == then[..., own])
            reorders = (stays[..., later] & meets).any(-1) & (now != then)[..., axis]
            inner = np.where(stays[..., later] & meets, self._sizes[later], 1).prod(-1)
            costs += reorders * self.hardware.gather_seconds(span * inner, size // across, across)
        return costs

    def packing_seconds(
        self, nbytes: float, have: np.ndarray, want: np.ndarray, is_tiled: bool
    ) -> np.ndarray:
        """Returns the time of the copies around a collective, which also prevent fusion."""
        now, then = have[:, None], want[None]
        sends = ((now != then) & (now != REPLICATED_AXIS)).any(-1)
        swaps = (STEPS[now, then] == Reshard.ALL_TO_ALL).any(-1)
        shards = np.minimum(*(np.where(x >= 0, self._sizes, 1).prod(-1) for x in (now, then)))
        passes = np.where(swaps & is_tiled, _RETILING_PASSES, _PACKING_PASSES * sends)
        return passes * nbytes / shards / self.hardware.memory_bandwidth

    def is_one_piece(self, shape: Sequence[int], have: np.ndarray, want: np.ndarray) -> np.ndarray:
        """Whether each shard that moves is contiguous, and so needs no packing."""
        now, then = have[:, None], want[None]
        dims = np.where(now != then, np.maximum(now, then), REPLICATED_AXIS)
        last = dims.max(-1, initial=REPLICATED_AXIS)
        is_one_dim = ((dims == last[..., None]) | (dims < 0)).all(-1)
        width = shape[-1] / np.where(dims == len(shape) - 1, self._sizes, 1).prod(-1)
        cuts_lanes = is_tpu(self.hardware) & (width % LANES != 0) & (last == len(shape) - 1)
        return is_one_dim & ~cuts_lanes

    def exposed_seconds(
        self, nbytes: float, have: np.ndarray, want: np.ndarray, working: float
    ) -> np.ndarray:
        """Returns the resharding time left after overlapping, within a slice, with `working`."""
        seconds = self.seconds(nbytes, have, want)
        if is_cpu(self.hardware):  # The same cores move the data.
            return seconds
        is_inside = ((have[:, None] == want[None]) | (np.array(self._across) == 1)).all(-1)
        return np.maximum(seconds - is_inside * working, NEVER_HIDDEN * seconds)

    def bytes_moved(self, nbytes: float, have: np.ndarray, want: np.ndarray) -> float:
        """Returns the largest collective's bytes between two layouts, as a dry run counts them."""
        moves = [self._moves(nbytes, have[None], want[None], a) for a in range(len(self._sizes))]
        return max((float(span[0, 0]) for span, passes in moves if passes[0, 0]), default=0.0)
