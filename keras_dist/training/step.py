"""A model's train, test or predict step under a distribution."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import cast

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of
from keras_dist.backends.scopes import dry_run_hook, using
from keras_dist.backends.step_protocol import Runner, StepInputs, StepSettings
from keras_dist.core.errors import NoRoomError
from keras_dist.core.types import Function, Nested, StepKind, Transform
from keras_dist.model import optimizers, preparation
from keras_dist.model.agreement import before_first_step
from keras_dist.model.inventory import is_built
from keras_dist.model.policy import Policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.parallel import context
from keras_dist.parallel.experts import load
from keras_dist.parallel.fused_loss import fusion
from keras_dist.parallel.remat import escapes
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.training.memory import MemoryBudget, unmeasured_loss_room

_PLANS_TRIED = 3
_MARGIN = 0.97


class Step:
    """Stands where Keras keeps a step function, as in `model.train_function`, and is called alike.

    `fit`, `evaluate` and `predict` run it, a dry run lowers it, and `Throughput` counts its FLOPs.
    """

    def __init__(
        self, model: keras.Model, kind: StepKind, policy: Policy, stock: Callable[[], Function]
    ) -> None:
        """`stock` makes the function that Keras would have made."""
        self.model, self.kind, self.policy, self._stock = model, kind, policy, stock
        self._runner: Runner | None = None
        self._budget: MemoryBudget | None = None

    def transforms(self) -> dict[str, Transform]:
        """What is wrapped around the model's own step, from the outermost to the innermost."""
        inner = self._inner_transforms()
        plan = self.policy.plan_transform(self.model, self.kind, _composed(inner))
        return {
            "batch layout": self._with_batch_layout,
            **({"plan": plan} if plan else {}),
            **inner,
        }

    def _inner_transforms(self) -> dict[str, Transform]:
        """Those that change which ops the step has, and so must come before its plan."""
        remat = self._budget and self._budget.transform()
        fused = self._fused_loss()
        # A plan sets the layouts of single ops, which the blocks of a loop would have to share.
        makes_loops = bool(remat) and not self.policy.plans
        simplify = functools.partial(backend().tracer.simplify, makes_loops=makes_loops)
        found = {
            "simplify": simplify if remat or fused else None,
            "remat": remat,
            "fused loss": fused,
            "expert load": load.transform(self.model, self.kind),
        }
        return {name: transform for name, transform in found.items() if transform}

    def _fused_loss(self) -> Transform | None:
        if not fusion.applies(self.model, self.kind, self.policy):
            return None
        room = self._budget.loss_room if self._budget else self._unmeasured_loss_room
        return fusion.transform(self.model, self.kind, self.policy, room)

    @functools.cached_property
    def _unmeasured_loss_room(self) -> float:
        return unmeasured_loss_room(self.model, self.policy)

    def __call__(self, *arguments: Nested) -> Nested:
        inputs = backend().trainer.take_inputs(self.model, self.kind, arguments)
        with using(self.policy), self._reviewing_new_variables(inputs):
            attempt = functools.partial(self._prepare_and_run, inputs)
            return escapes.retrying(self.model, attempt, self._forget_traces)

    def _prepare_and_run(self, inputs: StepInputs) -> Nested:
        with layer_record(self.model).lock:
            if self.policy.roles.sequence:
                context.review(self.model, self.kind, inputs.batches[0], self.policy)
            is_first = self.kind == "train" and self._budget is None
            self._budget = MemoryBudget(self.model, self.policy) if is_first else self._budget
            if self._needs_plan(inputs):
                return self._plan_and_run(inputs)
            if self._budget and not self.policy.plans:
                self._fit_memory(self._budget, inputs, is_first)
            runner = self._runner or self._compile()
            self._follow_other_threads(inputs)
        return self._run(runner, inputs)

    def _forget_traces(self) -> None:
        self._budget = self._runner = None

    def flops(self, batch: Nested) -> float:
        """Of the model's own products and convolutions, on all devices together."""
        with using(self.policy):
            return backend().tracer.train_flops(self.model, batch)

    def _with_batch_layout(self, step: Function) -> Function:
        return lambda *given: step(*given[:-1], lay_out_batch(given[-1], self.policy.roles))

    def _compile(self) -> Runner:
        transforms = self.transforms()
        settings = StepSettings(
            self.kind,
            self.policy.roles,
            _composed(transforms),
            self.policy.compiler_memory_limit(),
            follows_plan="plan" in transforms,
            has_rules=bool(self.policy.layout_map),
        )
        self._runner = backend().trainer.runner(self.model, settings, self._stock)
        return self._runner

    def _run(self, runner: Runner, inputs: StepInputs) -> Nested:
        if hook := dry_run_hook.get():
            hook(runner.lower(inputs))
        return runner(inputs)

    @contextlib.contextmanager
    def _reviewing_new_variables(self, inputs: StepInputs) -> Iterator[None]:
        """A trainer may leave it to the first step to build the model and its optimizer."""
        model, record = self.model, layer_record(self.model)
        optimizer = getattr(model, "optimizer", None)
        lacked_slots, was_reported = optimizer is not None and not optimizer.built, record.reported
        if not was_reported:
            with record.lock:
                _build(model, inputs.batches[0])
                preparation.place_late_variables(model, self.policy)
                preparation.review(model, self.policy)
                before_first_step(model)
        try:
            yield
        except BaseException:
            if lacked_slots:  # A traced function may make variables only in its first call.
                preparation.forget_compiled_functions([model], ("train_function",))
            raise
        if not was_reported or (lacked_slots and model.optimizer.built):
            record.reported = False
            preparation.review(model, self.policy)

    def _fit_memory(self, budget: MemoryBudget, inputs: StepInputs, is_first: bool) -> None:
        batch, before = max(inputs.batches, key=elements_of), budget.rung
        if budget.must_check(batch):
            runners = {budget.choice: self._runner}

            def measure() -> int:
                runner = runners[budget.choice] = runners.get(budget.choice) or self._compile()
                return runner.peak_bytes(inputs)

            if backend().traits.makes_slots_in_step:
                _build_slots(self.model, batch)
            try:
                budget.fit(measure)
            except BaseException:
                self._budget = self._runner = None
                raise
            self._runner = runners[budget.choice]
        if is_first or budget.rung != before:
            budget.log()

    def _needs_plan(self, inputs: StepInputs) -> bool:
        if not self.policy.plans:
            return False
        if self._runner is None and self.policy.wants_plan(self.model, self.kind):
            return True
        return self.policy.outgrows_plan(
            self.model, self.kind, max(inputs.batches, key=elements_of)
        )

    def _follow_other_threads(self, inputs: StepInputs) -> None:
        """Their plan may have moved the weights since this thread has read them."""
        if self.policy.plans and self.kind == "predict" and inputs.state:
            pairs = zip(inputs.state[0], self.model.trainable_variables, strict=True)
            if any(placement_of(value) != placement_of(weight) for value, weight in pairs):
                with backend().trainer.moving_variables(self.model, self.kind, inputs.state):
                    pass

    def _plan_and_run(self, inputs: StepInputs) -> Nested:
        """Plans again, with less memory, for as long as the compiler refuses the step."""
        record, share, refusal = layer_record(self.model), 1.0, None
        for _ in range(_PLANS_TRIED):
            self._runner = None
            try:
                self._plan(inputs, share)
            except NoRoomError as error:
                if refusal is None or record.plan.predicted.peak_bytes <= error.needed:
                    raise refusal or error from None
                self._plan(inputs, (error.needed + 1) / record.plan.memory_limit)
            try:
                return self._run(self._compile(), inputs)
            except RuntimeError as error:
                if (refusal := backend().trainer.memory_shortage(error)) is None or not record.plan:
                    raise
            # The compiler needs more than was predicted, so the next plan must leave that much.
            share = record.plan.predicted.peak_bytes / record.plan.memory_limit
            share *= _MARGIN * refusal.available / refusal.needed
            self._runner, refusal = (
                None,
                NoRoomError(
                    f"No plan fits: the compiler needs {refusal.needed} bytes per device for the "
                    f"last that was tried, and has {refusal.available}. Raise memory_limit, or "
                    "use a smaller batch, remat='full' or more devices.",
                    refusal.needed,
                    refusal.available,
                ),
            )
        raise refusal or NoRoomError("No plan fits.")

    def _plan(self, inputs: StepInputs, share: float) -> None:
        model, batch = self.model, max(inputs.batches, key=elements_of)
        if self.kind == "train" and backend().traits.makes_slots_in_step:
            _build_slots(model, batch)  # The plan must count them.

        def plan() -> None:
            transform = _composed(self._inner_transforms())
            with backend().trainer.moving_variables(model, self.kind, inputs.state):
                self.policy.plan_step(model, self.kind, batch, share, transform)

        if self._budget is None:
            return plan()
        self._budget.fit_plan(plan)
        return self._budget.log()


def _composed(transforms: dict[str, Transform]) -> Transform:
    return lambda step: functools.reduce(
        lambda f, wrap: wrap(f), reversed(transforms.values()), step
    )


def make_step(original: Function, model: keras.Model, force: bool = False) -> Function | None:
    """Stands for `make_train_function` and its like."""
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
        setattr(model, name, Step(model, cast(StepKind, name.split("_")[0]), policy, stock))
        return None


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


def _build_slots(model: keras.Model, batch: Nested) -> None:
    if all(optimizer.built for optimizer in optimizers.optimizers_of(model).values()):
        return
    if type(model).train_step is not keras.Model.train_step:
        backend().tracer.trace_step(model, "train", batch)  # Only it knows who trains what.
    elif is_built(model) and not model.optimizer.built:
        optimizers.build_provisionally(model.optimizer, model.trainable_variables)
