"""Our `model.train_function`, and its test and predict twins, which choose and run a `Step`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of
from keras_dist.backends.scopes import using
from keras_dist.backends.step_protocol import StepInputs
from keras_dist.core.types import Function, Nested, StepKind
from keras_dist.model import optimizers, preparation
from keras_dist.model.agreement import before_first_step
from keras_dist.model.inventory import is_built
from keras_dist.model.policy import Policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import tracing
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.training import context_review, memory, planning
from keras_dist.training.fused_loss import fusion
from keras_dist.training.microbatches import review
from keras_dist.training.step import Step


class StepFunction:
    def __init__(
        self, model: keras.Model, kind: StepKind, policy: Policy, stock: Callable[[], Function]
    ) -> None:
        self.model, self.kind, self.policy, self._stock = model, kind, policy, stock
        self.step: Step | None = None
        self._budget: memory.MemoryBudget | None = None

    def __call__(self, *arguments: Nested) -> Nested:
        inputs = backend().trainer.take_inputs(self.model, self.kind, arguments)
        with using(self.policy), _reviewing_new_variables(self.model, self.policy, inputs):
            return self._run_with_retries(inputs)

    def flops(self, batch: Nested) -> float:
        """Counts the FLOPs of a train step's matmuls and convolutions, on all devices together."""
        with using(self.policy):
            return backend().tracer.train_flops(self.model, batch)

    def _forget(self) -> None:
        self._budget = self.step = None

    def _make_step(self) -> Step:
        model, kind, policy, budget = self.model, self.kind, self.policy, self._budget
        room = None
        if fusion.applies(model, kind, policy):
            room = budget.loss_room if budget else memory.unmeasured_loss_room(model, policy)
        return Step(model, kind, policy, self._stock, budget.transform() if budget else None, room)

    def _run_with_retries(self, inputs: StepInputs) -> Nested:
        """Runs the step, and retraces it if a layer leaks a traced tensor to a global or closure.

        Layers of that class then get no inner trace. JAX reports a leak before the step runs.
        """
        while True:
            traced: dict[str, keras.Layer] = {}
            try:
                with tracing(inner_traces=traced):
                    return self._run(inputs)
            except Exception as error:
                layer = traced.get(backend().autodiff.escaped_from(error) or "")
                if layer is None or layer_record(layer).lets_tensors_escape:
                    raise
            for other in [layer, *compat.all_layers(self.model)]:
                layer_record(other).lets_tensors_escape |= type(other) is type(layer)
            self._forget()

    def _run(self, inputs: StepInputs) -> Nested:
        model, kind, policy = self.model, self.kind, self.policy
        batch = max(inputs.batches, key=elements_of)
        with layer_record(model).lock:
            if policy.roles.sequence:
                context_review.review(model, kind, inputs.batches[0], policy)
            if kind == "train" and policy.microbatches > 1 and not policy.roles.stages:
                review.review(model, inputs.batches[0], policy)
            if kind == "train" and self._budget is None:
                self._budget = memory.MemoryBudget(model, policy)
            is_new = self.step is None and policy.wants_plan(model, kind)
            if is_new or policy.outgrows_plan(model, kind, batch):
                _build_slots(model, kind, batch)  # The plan must count them.
                self.step = None
                self.step, results = planning.plan_and_run(
                    model, self._make_step, self._budget, inputs
                )
                return results
            if self._budget and not policy.plans:
                self._fit_memory(self._budget, inputs, batch)
            step = self.step = self.step or self._make_step()
            step.runner  # noqa: B018  Creates the cached runner while the lock is held.
            self._follow_other_threads(inputs)
        return step(inputs)

    def _fit_memory(self, budget: memory.MemoryBudget, inputs: StepInputs, batch: Nested) -> None:
        is_first, before = self.step is None, budget.level
        if budget.must_check(batch):
            steps = {budget.choice: self.step}

            def measure() -> int:
                step = steps[budget.choice] = steps.get(budget.choice) or self._make_step()
                return step.runner.peak_bytes(inputs)

            _build_slots(self.model, self.kind, batch)
            try:
                budget.fit(measure)
            except BaseException:
                self._forget()
                raise
            self.step = steps[budget.choice]
        if is_first or budget.level != before:
            budget.log()

    def _follow_other_threads(self, inputs: StepInputs) -> None:
        """Reloads this call's weights if another thread's plan has resharded them."""
        if self.policy.plans and self.kind == "predict" and inputs.state:
            pairs = zip(inputs.state[0], self.model.trainable_variables, strict=True)
            if any(placement_of(value) != placement_of(weight) for value, weight in pairs):
                with backend().trainer.moving_variables(self.model, self.kind, inputs.state):
                    pass


def make_step_function(
    original: Function, model: keras.Model, force: bool = False
) -> Function | None:
    """Intercepts `make_train_function`, `make_test_function` and `make_predict_function`."""
    name = original.__name__.removeprefix("make_")

    def stock() -> Function:
        installed = getattr(model, name)
        original(model, True)
        made = getattr(model, name)
        setattr(model, name, installed)
        return made

    with layer_record(model).lock:
        exists = getattr(model, name) is not None
        # By now Keras has built whatever was unbuilt when the step was asked for.
        policy = policy_of(model) if exists else preparation.prepare(model)
        if policy is not None:
            before_first_step(model)
        if policy is None or (exists and not force):
            return original(model, force)
        setattr(model, name, StepFunction(model, cast(StepKind, name.split("_")[0]), policy, stock))
        return None


@contextlib.contextmanager
def _reviewing_new_variables(
    model: keras.Model, policy: Policy, inputs: StepInputs
) -> Iterator[None]:
    """Checks the layouts of variables that are built only in the model's first step."""
    record = layer_record(model)
    optimizer = getattr(model, "optimizer", None)
    lacked_slots, was_reported = optimizer is not None and not optimizer.built, record.reported
    if not was_reported:
        with record.lock:
            _build(model, inputs.batches[0])
            preparation.place_late_variables(model, policy)
            preparation.review(model, policy)
            before_first_step(model)
    try:
        yield
    except BaseException:
        if lacked_slots:  # A traced function may make variables only in its first call.
            preparation.forget_compiled_functions([model], ("train_function",))
        raise
    if not was_reported or (lacked_slots and model.optimizer.built):
        record.reported = False
        preparation.review(model, policy)


def _build(model: keras.Model, batch: Nested) -> None:
    """Builds before the first step, so that rules are checked before any weight changes."""
    inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
    dense = all(hasattr(x, "__array__") for x in keras.tree.flatten(inputs))
    if model.built or not dense or model.run_eagerly:
        return
    # A model that cannot be called this way is built by its step, which reports real faults.
    with contextlib.suppress(Exception):
        symbolic = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)
        compat.compute_output_spec(model, symbolic)


def _build_slots(model: keras.Model, kind: StepKind, batch: Nested) -> None:
    if kind != "train" or not backend().traits.makes_slots_in_step:
        return
    if all(optimizer.built for optimizer in optimizers.optimizers_of(model).values()):
        return
    if type(model).train_step is not keras.Model.train_step:
        backend().tracer.trace_step(model, "train", batch)  # Tracing builds its optimizers.
    elif is_built(model) and not model.optimizer.built:
        optimizers.build_provisionally(model.optimizer, model.trainable_variables)
