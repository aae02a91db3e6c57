"""A model's train, test or predict step, under one distribution and one choice of savings."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import keras

from keras_dist.adapters.experts import load
from keras_dist.backends import backend
from keras_dist.backends.scopes import dry_run_hook
from keras_dist.backends.step_protocol import Runner, StepInputs, StepSettings
from keras_dist.core.types import Function, Nested, StepKind, Transform, unchanged
from keras_dist.model import host_memory
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import tracing
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.training import pipeline
from keras_dist.training.fused_loss import fusion
from keras_dist.training.microbatches.accumulation import Microbatches
from keras_dist.training.remat.transform import Remat
from keras_dist.training.stages import Stages


@dataclass(eq=False)
class Step:
    model: keras.Model
    kind: StepKind
    policy: Policy
    stock: Callable[[], Function]
    """Makes the function that Keras would have made."""
    remat: Remat | None = None
    loss_room: float | None = None
    """The bytes of a device that the fused loss may take. None if the loss cannot be fused."""
    stages: Stages = field(default_factory=Stages)

    def __call__(self, inputs: StepInputs) -> Nested:
        if hook := dry_run_hook.get():
            hook(self.runner.lower(inputs))
        return self.runner(inputs)

    def transform(self, step: Function, schedule: Transform = unchanged) -> Function:
        """Wraps the model's step in all that changes which ops it has. A plan lays those out."""
        inside, stages = functools.partial(self.inside, schedule), self.stages
        if self.policy.microbatches > 1 and self.kind != "predict" and not self.policy.roles.stages:
            stages = stages._replace(accumulation=Microbatches(self.model, self.policy))
        elif self.kind != "train":
            return inside(step)
        return stages.around(step, inside)

    def inside(
        self, schedule: Transform, step: Function, after: Transform | None = None
    ) -> Function:
        """Wraps what runs once for each microbatch. `after` gets that before it is simplified."""
        model, kind, policy, room = self.model, self.kind, self.policy, self.loss_room
        remat, staging = self.remat, None
        if policy.roles.stages:  # Checkpointing is what marks the blocks, in any kind of step.
            blocks = remat.blocks if remat else pipeline.checked_blocks_of(model, policy)
            remat = remat or Remat(blocks, len(blocks), policy)
            staging = pipeline.Pipeline(model, policy, blocks, remat.keeps()[blocks[0]])
        fused = None if room is None else fusion.transform(model, kind, policy, room)
        # A plan sets the layouts of single ops, which the blocks of a loop would have to share.
        makes_loops = bool(remat) and not policy.plans
        simplify = functools.partial(backend().tracer.simplify, makes_loops=makes_loops)
        techniques = [after, staging, remat, fused, load.transform(model, kind), schedule]
        wrapped = _composed([simplify if remat or fused else None, *techniques])(step)
        return functools.partial(self._offloading, wrapped) if policy.offload == "all" else wrapped

    def _offloading(self, step: Function, *given: Nested) -> Nested:
        sizes: list[int] = []
        with tracing(offload_inputs=sizes.append):
            results = step(*given)
        each = sum(sizes) // self.policy.abstract_mesh.count(self.policy.roles.tokens)
        if self.kind == "train":
            layer_record(self.model).offloaded_bytes = each
        host_memory.check_room(self.policy, each, f"the blocks' inputs of {self.model.name!r}")
        return results

    def with_batch_layout(self, step: Function) -> Function:
        return lambda *given: step(*given[:-1], lay_out_batch(given[-1], self.policy.roles))

    @functools.cached_property
    def runner(self) -> Runner:
        plan = self.policy.plan_transform(self.model, self.kind, self.transform)
        settings = StepSettings(
            self.kind,
            self.policy.roles,
            unchanged,
            self.policy.compiler_memory_limit(),
            follows_plan=plan is not None,
            has_rules=bool(self.policy.layout_map),
        )
        inner = functools.partial(
            self.transform, schedule=backend().trainer.scheduling(self.model, settings)
        )
        settings = settings._replace(transform=_composed([self.with_batch_layout, plan, inner]))
        return backend().trainer.runner(self.model, settings, self.stock)


def _composed(transforms: Sequence[Transform | None]) -> Transform:
    """The first is the outermost."""
    given = list(filter(None, transforms))[::-1]
    return lambda step: functools.reduce(lambda inner, wrap: wrap(inner), given, step)
