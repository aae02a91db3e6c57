"""Finding the best way to run a job: a cost model ranks the meshes, and dry runs check some."""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import Literal

import keras

from keras_dist.cluster.topology import hardware_of, report_if_unknown
from keras_dist.core.chips import is_cpu
from keras_dist.core.export import export
from keras_dist.core.hardware import parse_bytes
from keras_dist.core.types import Device, Nested, Tensor
from keras_dist.planner.estimates import Estimator
from keras_dist.planner.workload import arrangements
from keras_dist.runtime.progress import progress, shows_progress
from keras_dist.sharding.device_mesh import flat_devices, resolve_devices
from keras_dist.sharding.hybrid_mesh import HybridMesh
from keras_dist.tools.dry_run import check_builder, run_dry
from keras_dist.tools.probe import read_workload
from keras_dist.tools.report import Report
from keras_dist.tools.ways import Way, Ways

_MOST_DEVICES, _MOST_ROWS_EACH = 2**14, 2**20
_REMATS: tuple[Literal["full"] | None, ...] = None, "full"
_ROOM_WORTH_A_NOTE = 1.15
_TIE = 1.02
_MOST_FINALISTS, _CLOSE_ENOUGH = 3, 1.25
"""On GPUs, so many are compiled, if their predicted steps are within that factor of the best."""


@export
def search(
    build_model: Callable[[], keras.Model],
    x: Tensor,
    y: Tensor = None,
    sample_weight: Nested = None,
    *,
    devices: Iterable[Device],
    memory_limit: int | str | None = None,
    verbose: bool = True,
) -> Ways:
    """Ranks the meshes and settings with which a job could run, and checks the best by a dry run.

    No weights are allocated. If the best does not fit after all, the next is checked. On GPUs up
    to three finalists are checked, and ranked by XLA's schedule.

    Args:
        build_model: As for `dry_run`: makes a new model, compiles it and returns it.
        x: With `y` and `sample_weight`, one global batch.
        devices: Real ones, or those of `gpu_devices` or `tpu_devices`.
        memory_limit: Peak bytes per device, or a size such as `"32GiB"`. By default the device's.
        verbose: Whether to show progress and print the table.

    Returns:
        A list, best first. Each way has `.distribution`, `.fits`, `.peak_bytes`, `.step_seconds`,
        `.largest_batch` and `.code`, the lines to paste. The first also has `.report`.

    ```python
    def build_model():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16)])
        model.compile("adam", "mse")
        return model

    x, y = np.ones((8, 8)), np.ones((8, 16))
    best = keras_dist.search(build_model, x, y, devices=keras_dist.list_devices())[0]
    with best.distribution.scope():
        build_model().fit(x, y)
    ```
    """
    check_builder(build_model)
    ways = run_search(build_model, lambda _: (x, y, sample_weight), devices, memory_limit, verbose)
    if verbose:
        print(ways)
    return ways


def run_search(
    build_model: Callable[[], keras.Model],
    batch_for: Callable[[keras.Model], Nested],
    devices: Iterable[Device],
    memory_limit: int | str | None,
    verbose: bool,
) -> Ways:
    with shows_progress.set(verbose), progress("Ranking the meshes"):
        ranking = Ranking(build_model, batch_for, devices, memory_limit)
    while way := ranking.next_to_check():
        ranking.confirm(way, run_dry(build_model, batch_for, way.distribution, verbose))
    return ranking.finished()


class Ranking:
    def __init__(
        self,
        build_model: Callable[[], keras.Model],
        batch_for: Callable[[keras.Model], Nested],
        devices: Iterable[Device],
        memory_limit: int | str | None,
    ) -> None:
        asked = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
        self._devices, self._memory_limit = flat_devices(devices), memory_limit
        whole = HybridMesh((-1,), (-1,), ("all",), self._devices)
        (self._per_node,), (self._nodes,) = whole.ici_mesh_shape, whole.dcn_mesh_shape
        resolved = resolve_devices(self._devices)
        self._chip = hardware_of(resolved)
        report_if_unknown(self._chip, strict=False)
        self._limit = min(asked or self._chip.memory, self._chip.memory)
        self._job = read_workload(build_model, batch_for, resolved, verbose=False)
        title = f"Ways to train {self._job.model!r} on {len(resolved)} x {self._chip.name}"
        self.ways = Ways(title, self._limit)
        self.ways += self._candidates()
        self._sort()

    def next_to_check(self) -> Way | None:
        if not self.ways[0].report:
            return self.ways[0]
        finalists = self._finalists()
        if not 0 < len(finalists) < _MOST_FINALISTS:
            return None
        bound = _CLOSE_ENOUGH * min(way.predicted_step_seconds for way in finalists)
        # Where a mesh fits without rematerialization, that can only add time.
        meshes = [way.arrangement for way in finalists]
        rivals = (x for x in self.ways if x.fits and not x.report and x.arrangement not in meshes)
        close = [way for way in rivals if way.predicted_step_seconds <= bound]
        # Of those that the cost model cannot tell apart, the most sharded has the shortest update.
        tied = (x for x in close if x.step_seconds <= _TIE * close[0].step_seconds)
        return min(tied, key=lambda way: way.predicted_peak_bytes, default=None)

    def finished(self) -> Ways:
        best = self.ways[0]
        if not best.fits:
            self.ways.devices_needed = self._devices_needed(best)
        elif best.remat and best.peak_bytes * _ROOM_WORTH_A_NOTE < self._limit:
            self.ways.notes.append(
                'remat="auto" would compute less again, and take several compiles to find how much.'
            )
        return self.ways

    def _finalists(self) -> list[Way]:
        """The ways that fit, and whose steps XLA's schedule has timed."""
        return [
            x for x in self.ways if x.fits and x.report and x.report.exposed_seconds is not None
        ]

    def confirm(self, way: Way, report: Report) -> None:
        """Takes a dry run's verdict, and puts first what is to be checked next."""
        way.report, way.fits, way.peak_bytes = report, report.fits, report.peak_bytes
        rows, factor = self._job.rows, report.peak_bytes / way.predicted_peak_bytes
        way.largest_batch = self._largest_batch(self._estimator(way), factor)
        way.largest_batch = (
            max(way.largest_batch, rows) if way.fits else min(way.largest_batch, rows - 1)
        )
        for other in self.ways if not way.fits else ():
            if not other.report and other.remat == way.remat:  # Likely to be as far off.
                other.peak_bytes = math.ceil(other.predicted_peak_bytes * factor)
                other.fits = other.peak_bytes <= self._limit
                other.largest_batch = self._largest_batch(self._estimator(other), factor)
        if report.exposed_seconds is not None and report.step_seconds:
            way.step_seconds = report.step_seconds
        if finalists := self._finalists():  # The others' predictions are as optimistic.
            slowdown = max(x.step_seconds / x.predicted_step_seconds for x in finalists)
            for other in (x for x in self.ways if not x.report):
                other.step_seconds = other.predicted_step_seconds * slowdown
        self._sort()

    def _sort(self) -> None:
        def rank(way: Way) -> tuple[bool, float, bool]:
            figure = way.step_seconds if way.fits else way.peak_bytes
            return not way.fits, figure, way.fits != bool(way.report)

        self.ways.sort(key=rank)

    def _estimator(self, way: Way) -> Estimator:
        return Estimator(self._job, way.arrangement, self._chip, bool(way.remat))

    def _candidates(self) -> list[Way]:
        job, ways = self._job, []
        for arrangement in arrangements(job, self._per_node, self._nodes):
            for remat in _REMATS if job.blocks else (None,):
                estimator = Estimator(job, arrangement, self._chip, bool(remat))
                peak, seconds, limited_by = estimator.estimate()
                plain = peak + estimator.logit_bytes()
                peak = plain if plain <= self._limit and not is_cpu(self._chip) else peak
                figures = peak <= self._limit, peak, peak, seconds, seconds, limited_by
                largest = self._largest_batch(estimator)
                ways.append(
                    Way(arrangement, remat, *figures, largest, self._devices, self._memory_limit)
                )
        # Devices with no row of their own are a last resort.
        even = [way for way in ways if job.rows % self._estimator(way).batch_shards == 0]
        return even if any(way.fits for way in even) else ways

    def _largest_batch(self, estimator: Estimator, factor: float = 1) -> int:
        def peak(each: int) -> int:
            return int(factor * estimator.peak_bytes(each * estimator.batch_shards))

        each = bisect.bisect(range(1, _MOST_ROWS_EACH), self._limit, key=peak)
        return each * estimator.batch_shards

    def _devices_needed(self, smallest: Way) -> int | None:
        """First a larger node, up to eight devices, and then more nodes."""
        job, per_node, nodes = self._job, self._per_node, self._nodes
        # What was not predicted need not shrink with more devices.
        unforeseen = max(smallest.peak_bytes - smallest.predicted_peak_bytes, 0)
        while per_node * nodes < _MOST_DEVICES:
            per_node, nodes = (2 * per_node, nodes) if per_node <= 4 else (per_node, 2 * nodes)
            # The data axis saves no memory, and where the axes lie changes none.
            options = (x for x in arrangements(job, per_node * nodes, 1) if x.sizes.data == 1)
            estimators = (Estimator(job, x, self._chip, bool(job.blocks)) for x in options)
            if any(each.peak_bytes(job.rows) + unforeseen <= self._limit for each in estimators):
                return per_node * nodes
        return None
