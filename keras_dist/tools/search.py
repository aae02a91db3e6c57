"""`search`: a cost model ranks a job's configurations, and dry runs check the best."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import keras

from keras_dist.backends import backend
from keras_dist.cluster.topology import hardware_of, report_if_unknown, with_node_bandwidth
from keras_dist.core.chips import GPUS, is_cpu
from keras_dist.core.counts import parse_count
from keras_dist.core.errors import NoPipelineError
from keras_dist.core.export import export
from keras_dist.core.hardware import LINK_SHARE, parse_bytes
from keras_dist.core.types import Device, Nested, Tensor
from keras_dist.planner.decoding import DecodingEstimator
from keras_dist.planner.estimates import Estimator
from keras_dist.planner.pipelines import PipelineEstimator
from keras_dist.planner.workload import Arrangement, arrangements, divisors
from keras_dist.runtime.progress import progress, shows_progress
from keras_dist.sharding.device_mesh import flat_devices, resolve_devices
from keras_dist.sharding.hybrid_mesh import HybridMesh
from keras_dist.tools.configurations import Configuration, Configurations
from keras_dist.tools.dry_run import check_builder, check_step, run_dry
from keras_dist.tools.probe import read_workload
from keras_dist.tools.report import Report

_MOST_DEVICES, _MOST_ROWS_EACH = 2**14, 2**20
_OFFLOADS = None, "optimizer", "all"
_REMATS: tuple[Literal["full"] | None, ...] = None, "full"
_ROOM_WORTH_A_NOTE = 1.15
_TIE = 1.02
_SLOWEST_NVLINK = 5e10
"""Only GPUs with slower links to their neighbours get stages inside a node."""
_MOST_FINALISTS, _CLOSE_ENOUGH = 3, 1.25
"""On GPUs: how many configurations are compiled, and within what factor of the best prediction."""


@export
def search(
    build_model: Callable[[], keras.Model],
    x: Tensor,
    y: Tensor = None,
    sample_weight: Nested = None,
    *,
    devices: Iterable[Device],
    memory_limit: int | str | None = None,
    microbatches: int | None = None,
    step: str = "train",
    node_bandwidth: float | str | None = None,
    verbose: bool = True,
) -> Configurations:
    """Ranks the meshes and settings with which a job could run, and checks the best by a dry run.

    No weights are allocated. If the best does not fit after all, the next is checked. On GPUs up
    to three finalists are checked, and ranked by XLA's schedule.

    Args:
        build_model: As for `dry_run`: makes a new model, compiles it and returns it.
        x: With `y` and `sample_weight`, one global batch.
        devices: Real ones, or those of `gpu_devices` or `tpu_devices`.
        memory_limit: Peak bytes per device, or a size such as `"32GiB"`. By default the device's.
        microbatches: How many to run a batch in. By default a pipeline gets its best number, and
            other meshes one. Those get more to fit on several nodes, or if nothing else fits.
        step: As for `dry_run`. For "generate", the ranking is by the time for each new token.
        node_bandwidth: As for `dry_run`. Where it is low, a pipeline across the nodes wins.
        verbose: Whether to show progress and print the table.

    Returns:
        A list of configurations, best first. Each has `.distribution`, `.fits`, `.peak_bytes`,
        `.step_seconds`, `.largest_batch` and `.code`, the lines to paste. The first has `.report`.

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
    found = run_search(
        build_model,
        lambda _: (x, y, sample_weight),
        devices,
        memory_limit,
        microbatches,
        step,
        verbose,
        node_bandwidth=node_bandwidth,
    )
    if verbose:
        print(found)
    return found


def run_search(
    build_model: Callable[[], keras.Model],
    batch_for: Callable[[keras.Model], Nested],
    devices: Iterable[Device],
    memory_limit: int | str | None,
    microbatches: int | None,
    step: str,
    verbose: bool,
    offload: str | None = None,
    node_bandwidth: float | str | None = None,
) -> Configurations:
    with shows_progress.set(verbose), progress("Ranking the meshes"):
        ranking = Ranking(
            build_model,
            batch_for,
            devices,
            memory_limit,
            microbatches,
            step,
            offload,
            node_bandwidth,
        )
    while each := ranking.next_to_check():
        try:
            report = run_dry(
                build_model, batch_for, each.distribution, verbose, step, None, node_bandwidth
            )
        except NoPipelineError as error:
            ranking.drop_pipelines(error)
        else:
            ranking.confirm(each, report)
    return ranking.finished()


class Ranking:
    def __init__(
        self,
        build_model: Callable[[], keras.Model],
        batch_for: Callable[[keras.Model], Nested],
        devices: Iterable[Device],
        memory_limit: int | str | None,
        microbatches: int | None = None,
        step: str = "train",
        offload: str | None = None,
        node_bandwidth: float | str | None = None,
    ) -> None:
        check_step(step)
        self._offers_more = step in ("train", "test")
        self._microbatches = microbatches
        count = parse_count(1 if microbatches is None else microbatches, "microbatches")
        asked = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
        self._devices, self._memory_limit = flat_devices(devices), memory_limit
        whole = HybridMesh((-1,), (-1,), ("all",), self._devices)
        (self._per_node,), (self._nodes,) = whole.ici_mesh_shape, whole.dcn_mesh_shape
        resolved = resolve_devices(self._devices)
        chip = with_node_bandwidth(hardware_of(resolved), node_bandwidth, resolved)
        self._chip = dataclasses.replace(chip, dcn_bandwidth=LINK_SHARE * chip.dcn_bandwidth)
        report_if_unknown(self._chip, strict=False)
        self._limit = min(asked or self._chip.memory, self._chip.memory)
        self._job = read_workload(build_model, batch_for, resolved, step)
        title = f"Configurations for {self._job.model!r} on {len(resolved)} x {self._chip.name}"
        self.configurations = Configurations(title, self._limit, step)
        has_slow_links = chip.link_bandwidth < _SLOWEST_NVLINK and chip.name in GPUS
        every = arrangements(self._job, self._per_node, self._nodes)
        self._arrangements = [x for x in every if x.inside.pipeline == 1 or has_slow_links]
        self.configurations += self._candidates(count, offload)
        is_tight = self._nodes > 1 or not any(x.fits for x in self.configurations)
        if is_tight and self._offers_more and microbatches is None:
            self.configurations += self._with_microbatches(list(self.configurations))
        self.configurations += self._pipelines(offload)
        self._offloads = _OFFLOADS[_OFFLOADS.index(offload) :]
        self._sort()

    def next_to_check(self) -> Configuration | None:
        if self._offers_more and not self.configurations[0].fits and self.configurations[0].report:
            self._offer_more()
        if not self.configurations[0].report:
            return self.configurations[0]
        finalists = self._finalists()
        if not 0 < len(finalists) < _MOST_FINALISTS:
            return None
        bound = _CLOSE_ENOUGH * min(x.predicted_step_seconds for x in finalists)
        # Where a mesh fits without rematerialization, adding it only costs time.
        meshes = [x.arrangement for x in finalists]
        others = (x for x in self.configurations if x.arrangement not in meshes)
        close = [x for x in others if x.fits and not x.report and x.predicted_step_seconds <= bound]
        # A pipeline and a plain mesh err in different ways, so the best of each is checked.
        kinds = {x.has_stages for x in finalists}
        close = [x for x in close if x.has_stages not in kinds] or close
        # Of those that the cost model cannot tell apart, the most sharded has the shortest update.
        tied = (x for x in close if x.step_seconds <= _TIE * close[0].step_seconds)
        return min(tied, key=lambda x: x.predicted_peak_bytes, default=None)

    def finished(self) -> Configurations:
        best = self.configurations[0]
        if not best.fits:
            self.configurations.devices_needed = self._devices_needed(best)
        elif best.remat and best.peak_bytes * _ROOM_WORTH_A_NOTE < self._limit:
            self.configurations.notes.append(
                'remat="auto" would compute less again, and take several compiles to find how much.'
            )
        return self.configurations

    def drop_pipelines(self, error: NoPipelineError) -> None:
        self.configurations[:] = (x for x in self.configurations if not x.has_stages)
        self._arrangements = [x for x in self._arrangements if x.sizes.pipeline == 1]
        self.configurations.notes.append(f"Pipelines are left out. {error}")

    def _offer_more(self) -> None:
        """Adds the next configurations that should fit: more microbatches, and then offloading."""
        smallest, rows = self.configurations[0], self._job.rows
        unforeseen = max(smallest.peak_bytes - smallest.predicted_peak_bytes, 0)
        known = {(x.arrangement, x.savings) for x in self.configurations}
        counts = [n for n in range(1, rows + 1) if rows % n == 0]
        counts = [self._microbatches] if self._microbatches else counts
        offloads = (
            backend().traits.can_offload and self._job.step == "train" and not is_cpu(self._chip)
        )
        for offload in self._offloads if offloads else self._offloads[:1]:
            for count in counts:
                options = self._candidates(count, offload)
                even = (
                    x
                    for x in options
                    if count == 1 or rows // count % self._estimator(x).batch_shards == 0
                )
                staged = self._pipelines(offload) if count == counts[0] else ()
                new = (x for x in (*even, *staged) if (x.arrangement, x.savings) not in known)
                if found := [x for x in new if x.peak_bytes + unforeseen <= self._limit]:
                    self.configurations += found
                    return self._sort()
        self._offers_more = False
        return None

    def _finalists(self) -> list[Configuration]:
        """Returns the configurations that fit and that XLA's schedule has timed."""
        fitting = (x for x in self.configurations if x.fits)
        return [x for x in fitting if x.report and x.report.exposed_seconds is not None]

    def confirm(self, checked: Configuration, report: Report) -> None:
        """Records a dry run's result, corrects the other predictions by it, and sorts again."""
        checked.report, checked.fits, checked.peak_bytes = report, report.fits, report.peak_bytes
        rows, factor = self._job.rows, report.peak_bytes / checked.predicted_peak_bytes
        largest = self._largest_batch(self._estimator(checked), factor)
        checked.largest_batch = max(largest, rows) if checked.fits else min(largest, rows - 1)
        for other in self.configurations if not checked.fits else ():
            is_alike = len({(x.has_stages, x.remat, x.offload) for x in (other, checked)}) == 1
            is_alike &= other.has_stages or other.microbatches == checked.microbatches
            if is_alike and not other.report:  # Likely as far off.
                other.peak_bytes = math.ceil(other.predicted_peak_bytes * factor)
                other.fits = other.peak_bytes <= self._limit
                other.largest_batch = self._largest_batch(self._estimator(other), factor)
        if report.exposed_seconds is not None and report.step_seconds:
            checked.step_seconds = report.token_seconds or report.step_seconds
        if finalists := self._finalists():  # The others' predictions are as optimistic.
            slowdown = max(x.step_seconds / x.predicted_step_seconds for x in finalists)
            for other in (x for x in self.configurations if not x.report):
                other.step_seconds = other.predicted_step_seconds * slowdown
        self._sort()

    def _sort(self) -> None:
        def rank(x: Configuration) -> tuple[bool, float, bool]:
            figure = x.step_seconds if x.fits else x.peak_bytes
            return not x.fits, figure, x.fits != bool(x.report)

        self.configurations.sort(key=rank)

    def _estimator(self, x: Configuration) -> Estimator:
        return self._estimator_of(x.arrangement, *x.savings)

    def _estimator_of(self, arrangement: Arrangement, *savings: Any) -> Estimator:
        kind = PipelineEstimator if arrangement.sizes.pipeline > 1 else Estimator
        kind = DecodingEstimator if self._job.step == "generate" else kind
        return kind(self._job, arrangement, self._chip, *savings)

    def _remats(self, offload: str | None) -> tuple[Literal["full"] | None, ...]:
        if offload == "all":
            return ("full",)
        return _REMATS if self._job.blocks and self._job.step == "train" else (None,)

    def _configuration(
        self, arrangement: Arrangement, remat: Any, microbatches: int, offload: str | None
    ) -> Configuration:
        estimator = self._estimator_of(arrangement, bool(remat), microbatches, offload)
        peak, seconds, limited_by = estimator.estimate()
        plain = peak + estimator.logit_bytes()
        peak = plain if plain <= self._limit and not is_cpu(self._chip) else peak
        figures = peak <= self._limit, peak, peak, seconds, seconds, limited_by
        rest = self._largest_batch(estimator), self._devices, self._memory_limit
        return Configuration(arrangement, remat, *figures, *rest, microbatches, offload)

    def _candidates(self, microbatches: int, offload: str | None = None) -> list[Configuration]:
        job, plain = self._job, (x for x in self._arrangements if x.sizes.pipeline == 1)
        options = itertools.product(plain, self._remats(offload))
        found = [self._configuration(*option, microbatches, offload) for option in options]
        # Meshes that do not divide the batch evenly are a last resort.
        even = [x for x in found if microbatches in self._even_counts(x.arrangement)]
        return even if any(x.fits for x in even) and job.step != "generate" else found

    def _even_counts(self, arrangement: Arrangement) -> list[int]:
        """Returns the numbers of microbatches that give every device equally many rows."""
        sizes = arrangement.sizes
        each, rest = divmod(self._job.rows, sizes.data * sizes.fsdp * sizes.expert)
        return [] if rest else divisors(each)

    def _with_microbatches(self, given: list[Configuration]) -> Iterator[Configuration]:
        """Yields each of those that do not fit with the fewest microbatches that do."""
        for x in (x for x in given if not x.fits):
            for count in self._even_counts(x.arrangement)[1:]:
                estimator = self._estimator_of(x.arrangement, bool(x.remat), count, x.offload)
                if estimator.peak_bytes(self._job.rows) <= self._limit:
                    yield self._configuration(x.arrangement, x.remat, count, x.offload)
                    break

    def _pipelines(self, offload: str | None) -> Iterator[Configuration]:
        """Yields each mesh that has stages, with its best number of microbatches."""
        staged = (x for x in self._arrangements if x.sizes.pipeline > 1)
        for arrangement, remat in itertools.product(staged, self._remats(offload)):
            enough = (n for n in self._even_counts(arrangement) if n >= arrangement.sizes.pipeline)
            costs = {}
            for count in (n for n in enough if self._microbatches in (None, n)):
                own = self._estimator_of(arrangement, bool(remat), count, offload).estimate()
                costs[count] = max(own.peak_bytes, self._limit), own.seconds
            if costs:
                yield self._configuration(
                    arrangement, remat, min(costs, key=costs.__getitem__), offload
                )

    def _largest_batch(self, estimator: Estimator, factor: float = 1) -> int:
        def peak(each: int) -> int:
            return int(factor * estimator.peak_bytes(each * estimator.batch_shards))

        most = 1
        while most < _MOST_ROWS_EACH and peak(most) <= self._limit:
            most *= 2
        each = bisect.bisect(range(1, most), self._limit, lo=most // 2, key=peak)
        return each * estimator.batch_shards

    def _devices_needed(self, smallest: Configuration) -> int | None:
        """Returns how many devices would fit the job: doubling a node up to 8, then the nodes."""
        job, per_node, nodes = self._job, self._per_node, self._nodes
        has_remat = bool(job.blocks) and job.step == "train"
        # Memory that the prediction missed may not shrink with more devices.
        unforeseen = max(smallest.peak_bytes - smallest.predicted_peak_bytes, 0)
        while per_node * nodes < _MOST_DEVICES:
            per_node, nodes = (2 * per_node, nodes) if per_node <= 4 else (per_node, 2 * nodes)
            # The data axis saves no memory, and the split into nodes does not affect it.
            every = arrangements(job, per_node * nodes, 1)
            options = (x for x in every if x.sizes.data == x.sizes.pipeline == 1)
            estimators = (self._estimator_of(x, has_remat) for x in options)
            if any(each.peak_bytes(job.rows) + unforeseen <= self._limit for each in estimators):
                return per_node * nodes
        return None
