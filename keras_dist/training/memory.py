"""Fits a train step into device memory, by sizing its fused loss and its checkpointing level."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of
from keras_dist.backends.ownership import is_first_process, spans_processes
from keras_dist.backends.scopes import is_dry_run
from keras_dist.cluster import meetings
from keras_dist.cluster.topology import known_memory, platform_of
from keras_dist.core.errors import NoRoomError
from keras_dist.core.formatting import format_bytes
from keras_dist.core.hardware import GIB
from keras_dist.core.types import Json, Nested
from keras_dist.model.inventory import every_variable
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import bytes_per_device, is_offloaded
from keras_dist.runtime.progress import progress
from keras_dist.runtime.reporting import report
from keras_dist.training import pipeline
from keras_dist.training.fused_loss import fusion
from keras_dist.training.remat.blocks import Block, repeated_blocks, selected_blocks
from keras_dist.training.remat.transform import Remat

_logger = logging.getLogger("keras_dist")
_BYTES_PER_UNIT = 64
"""An upper bound on a layer's activation bytes, per batch element and unit of weight width."""
_UNMEASURED_SHARE = 0.25
_REFINEMENTS, _FEW_BLOCKS = 3, 8


def limit_of(policy: Policy) -> int | None:
    """Returns the bytes that a step may use on a device, or None if its memory is unknown."""
    limits = policy.memory_limit, known_memory(policy.abstract_mesh.devices)
    return _agreed(policy, min(filter(None, limits), default=None))


def unmeasured_loss_room(model: keras.Model, policy: Policy) -> float:
    """Returns the bytes that the loss may use in a step whose peak memory is not measured."""
    limit = limit_of(policy)
    return 0 if limit is None else _UNMEASURED_SHARE * (limit - _state_bytes(model))


def _state_bytes(model: keras.Model) -> int:
    return sum(bytes_per_device(v) for v in every_variable(model) if not is_offloaded(v))


def _agreed(policy: Policy, value: Json) -> Json:
    """Returns the first process's `value`, so that all processes make the same choice."""
    is_shared = spans_processes(policy.abstract_mesh)
    return meetings.from_first("a step's memory", lambda: value) if is_shared else value


class MemoryBudget:
    """Chooses the checkpointing level and the loss's memory for one model's train step."""

    def __init__(self, model: keras.Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self._blocks = self._find_blocks()
        layer_record(model).loss_bytes = 0
        top = len(self._blocks) * len(backend().autodiff.KEEPS)
        self.is_automatic = policy.remat == "auto"
        every = range(0, top + 1, len(self._blocks) or 1)
        # Offloading the blocks' inputs asks for the least memory.
        self._knots = list(every) if self.is_automatic and policy.offload != "all" else [top]
        if policy.roles.stages:  # Stages always compute their cheap ops again, and all save alike.
            self._knots = [len(self._blocks)] if policy.remat is None else self._knots[-2:]
        self.level = self._knots[0]
        self._checked_elements = self._loss_changes = 0
        is_named = isinstance(policy.remat, str | None)
        self._note(f"remat={policy.remat!r}" if is_named else "remat selects them")

    def _find_blocks(self) -> list[Block]:
        model, asked = self._model, self._policy.remat
        if self._policy.roles.stages:
            return pipeline.checked_blocks_of(model, self._policy)
        if asked is None:
            return []
        if model.run_eagerly or backend().tracer.runs_op_by_op(model):
            blocks, cause = [], compat.why_not_jitted(model)
        elif callable(asked):
            blocks, cause = selected_blocks(model, asked), "remat selects none of its layers."
        else:
            blocks = repeated_blocks(model)
            cause = "it has no repeated blocks. Select layers with remat=lambda layer: ..."
        if not blocks and asked != "auto":
            message = f"Nothing in {model.name!r} is rematerialized: {cause}"
            report(message, strict=self._policy.strict)
        return blocks

    def transform(self) -> Remat | None:
        return Remat(self._blocks, self.level, self._policy) if self.level else None

    def must_check(self, batch: Nested) -> bool:
        """Whether the batch is the largest so far, and the step could be too large with it."""
        elements, policy, model = elements_of(batch), self._policy, self._model
        if elements <= self._checked_elements:
            return False
        self._checked_elements = elements
        if model.run_eagerly or backend().tracer.runs_op_by_op(model):
            return False
        if policy.memory_limit is not None:
            return True
        has_choices = len(self._knots) > 1 or fusion.applies(model, "train", policy)
        if not has_choices or self.limit is None:
            return False
        shapes = (getattr(x, "shape", ()) for x in keras.tree.flatten(batch))
        longest = max(size or 1 for shape in shapes for size in (1, *shape))
        units = sum(max(w.shape, default=0) + longest for w in model.weights)
        bound = 4 * _state_bytes(self._model) + _BYTES_PER_UNIT * elements * units
        if bound <= self.limit:
            self._note("the step fits")
        return bound > self.limit

    @functools.cached_property
    def limit(self) -> int | None:
        return limit_of(self._policy)

    @functools.cached_property
    def loss_room(self) -> float:
        """The bytes that the loss may use: at first all but the state, until `fit` lowers it."""
        if self._policy.plans or self.limit is None:
            return unmeasured_loss_room(self._model, self._policy)
        return self.limit - _state_bytes(self._model)

    @property
    def choice(self) -> tuple[int, int]:
        """A key for the current settings. Steps made under equal keys are the same."""
        return self.level, self._loss_changes

    def fit(self, measure: Callable[[], int]) -> None:
        """Picks a low level that fits. `measure` returns the peak bytes of the current choice."""
        limit, peaks, numbers = self.limit or 0, dict[int, int](), itertools.count(1)

        def peak_at(level: int) -> int:
            if level not in peaks:
                self.level = level
                task = f"Finding the step's memory under choice {next(numbers)}"
                with progress(task, is_dry_run() and is_first_process()):
                    peaks[level] = _agreed(self._policy, measure())
            return peaks[level]

        knots, record = self._knots, layer_record(self._model)
        # A deep step compiles far sooner as a loop of blocks, and is never smaller without one.
        is_deep = len(knots) > 2 and len(self._blocks) > _FEW_BLOCKS
        is_large = is_deep and _state_bytes(self._model) > GIB
        while True:
            needs_loop = is_large and peak_at(knots[1]) > limit
            excess = peak_at(knots[needs_loop]) - limit
            if excess <= 0 or not record.loss_bytes:
                break
            # A smaller loss costs less time than computing blocks again.
            self.loss_room, self._loss_changes = record.loss_bytes - excess, self._loss_changes + 1
            peaks.clear()
        knots = knots[needs_loop:]
        found = _lowest_that_fits(knots, peak_at, limit, refines=not self._policy.roles.stages)
        self.level = min(peaks, key=peaks.__getitem__) if found is None else found
        figures = f"{format_bytes(peaks[self.level])} of {format_bytes(limit)} a device"
        if found is None:
            self._note(f"the step still needs {figures}")
            self._refuse(peaks[self.level], limit)
        elif self.is_automatic:
            self._note(f"the step {'then needs' if self.level else 'fits, in'} {figures}")

    def fit_plan(self, plan: Callable[[], None]) -> None:
        """Picks a low level at which `plan` does not raise `NoRoomError`."""
        refusals: dict[int, NoRoomError] = {}

        @functools.cache
        def fails_at(level: int) -> int:
            self.level = level
            try:
                plan()
            except NoRoomError as error:
                refusals[level] = error
            return level in refusals

        found = _lowest_that_fits(self._knots, fails_at, 0, is_linear=False)
        self.level = min(refusals, key=lambda r: refusals[r].needed) if found is None else found
        if self.is_automatic:
            self._note("no plan fits otherwise" if self.level else "a plan fits")
        if found is None:
            raise refusals[self.level]

    def _note(self, reason: str) -> None:
        choice = f"{self.transform() or 'nothing'}; {reason}"
        if not self._blocks and self.is_automatic:
            choice = "nothing; the model has no repeated blocks"
        layer_record(self._model).remat_choice = choice

    def log(self) -> None:
        # Automatic checkpointing is a warning, so that it shows without configuring logging.
        loudness = logging.WARNING if self.level > self._knots[0] else logging.INFO
        if is_first_process() and not is_dry_run():
            choice = layer_record(self._model).remat_choice
            _logger.log(loudness, "Rematerialized in %r: %s.", self._model.name, choice)

    def _refuse(self, needed: int, limit: int) -> None:
        policy, is_exact = self._policy, backend().traits.knows_peak
        remedies = ["more microbatches", "mixed_bfloat16", "LoRA"]
        if backend().traits.can_offload and policy.offload != "all":
            remedies.insert(1, "offload='all'" if policy.offload else "offload='optimizer'")
        if not self.level:
            remat = "remat='auto'" if policy.remat is None else "remat=lambda layer: ..."
            remedies.insert(0, remat)
        if not policy.roles.weights:
            remedies.append("FullyShardedDataParallel")
        if not policy.roles.sequence:
            remedies.append("a context_axis for long sequences")
        message = (
            f"The train step of {self._model.name!r} needs {'' if is_exact else 'an estimated '}"
            f"{format_bytes(needed)} on each device, and the limit is {format_bytes(limit)}. "
            f"Weights and optimizer state take {format_bytes(_state_bytes(self._model))} of that. "
            f"Rematerialized: {self.transform() or 'nothing'}. Try {', '.join(remedies)}, more "
            f"devices{', or a higher memory_limit' if policy.memory_limit else ''}."
        )
        if is_dry_run():
            return  # The dry run's own report covers this.
        # A CPU's share of the host and an estimate are too rough to refuse a job by.
        if policy.memory_limit or (is_exact and platform_of(policy.abstract_mesh) != "cpu"):
            raise NoRoomError(message, needed, limit)
        report(message, strict=policy.strict)


def _lowest_that_fits(
    knots: Sequence[int],
    peak_at: Callable[[int], int],
    limit: int,
    *,
    is_linear: bool = True,
    refines: bool = True,
) -> int | None:
    """Returns a low checkpointing level that fits `limit`, or None if none of `knots` does.

    Each try costs a compile, so it scans `knots` and then refines a few times between two of them,
    by interpolation if `is_linear`. The result was tried, but may be slightly above the lowest.
    """
    position = next((i for i, knot in enumerate(knots) if peak_at(knot) <= limit), None)
    if not position:
        return None if position is None else knots[0]
    low, high = knots[position - 1], knots[position]
    for _ in range(_REFINEMENTS * refines):
        share = (peak_at(low) - limit) / (peak_at(low) - peak_at(high)) if is_linear else 0.5
        guess = low + math.ceil(share * (high - low))
        if guess >= high:
            break
        low, high = (low, guess) if peak_at(guess) <= limit else (guess, high)
    return high
