"""`summary`, a table of the layouts of a model's variables."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

import keras
from rich import box
from rich.table import Table

from keras_dist.adapters.attention import paths_in
from keras_dist.adapters.experts.weights import idle_parameters
from keras_dist.adapters.plain_paths import plain_paths_in
from keras_dist.core.export import export
from keras_dist.core.formatting import format_bytes
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import replicated, to_public
from keras_dist.distributions.base import REPLICATED
from keras_dist.model import placing, preparation
from keras_dist.model.inventory import check_is_layer, is_built, with_future_slots
from keras_dist.model.policy import Policy, VariableInfo, active_policy
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import shard_bytes, variable_bytes
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.tools.printing import plain, show
from keras_dist.tools.report import path_lines
from keras_dist.training import pipeline
from keras_dist.training.fused_loss import fusion

_LARGEST_SHOWN = 5
_SMALL_SHARE = 0.01
_NUMBER = re.compile(r"([_#]?\d+|(?<=[^\d/])(?=/))")
"""Matches a number in a key, or the empty spot where Keras's first layer of a kind has none."""


@dataclass(frozen=True)
class _Row:
    key: str
    group: str
    shape: tuple[int, ...]
    layout: str
    reason: str
    total: int
    per_device: int
    weight: str | None = None
    """The key of a slot's weight."""
    count: int = 1
    """How many similar weights the row stands for."""
    slots: tuple["_Row", ...] = ()


@export
def summary(model: keras.Model, *, expand: bool = False) -> None:
    """Prints each weight's layout, the rule that chose it, and its bytes per device.

    Slots that the optimizer has yet to make are counted, and not allocated. A model that is not
    sharded yet is shown as the current distribution will shard it at its first step.

    Args:
        model: A built model or layer.
        expand: Whether every variable gets a row. By default slots are folded into their weight's
            row, and weights that differ only by a number in their keys share one.

    ```python
    with keras_dist.DataParallel().scope():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, name="d1")])
    keras_dist.summary(model)
    ```
    """
    check_is_layer(model)
    if not is_built(model):
        raise ValueError(
            f"The model {model.name!r} has no weights yet. Build it, or call it on a batch, first."
        )
    own = preparation.remembered_policy(model)
    policy = own or active_policy()
    if own is not None:
        preparation.finalize_layouts(model, own)
    with with_future_slots(model) as infos:
        if policy is not None:
            placing.decide(infos, policy)
        rows = [_row(info, policy, is_planned=own is None) for info in infos]
    where = f"{type(policy).__name__} on {policy.abstract_mesh}" if policy else "not distributed"
    when = ", from its first step" if policy and not own else ""
    shown = rows if expand else _folded(rows)
    lines = _totals(rows, model) + _step_lines(model, policy) + _largest_replicated(shown)
    show(plain(f"{model.name}: {where}{when}", "bold"), _table(shown), *map(plain, lines))


def _row(info: VariableInfo, policy: Policy | None, *, is_planned: bool) -> _Row:
    decision, placement = info.decision, placement_of(info.variable)
    if policy and decision and (is_planned or placement is None):
        placement = Placement(policy.abstract_mesh, decision.spec)
    spec = placement.spec if placement else replicated(len(info.shape))
    reason = decision.reason if decision else ""
    if decision and decision.asked:
        reason += f" (uneven: asked {to_public(decision.asked)})"
    if placement and placement.mesh.pads(info.shape, spec):
        reason += f" (padded to {placement.mesh.padded_shape(info.shape, spec)})"
    group = "Weights" if info.record.role in ("weight", "foreign") else "Optimizer"
    total = variable_bytes(info.variable)
    return _Row(
        info.key,
        "Metrics" if info.record.role == "state" and info.key.startswith("metrics/") else group,
        info.shape,
        str(to_public(spec)),
        reason,
        total,
        shard_bytes(info.variable, placement) if placement else total,
        info.weight.key if info.weight else None,
    )


def _folded(rows: list[_Row]) -> list[_Row]:
    slots = defaultdict(list)
    for row in rows:
        slots[row.weight].append(row)
    alike: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in slots[None]:
        # Counters, seeds and metrics are in the totals, and say nothing of the sharding.
        is_small_state = row.group != "Weights" and not row.shape
        if not (is_small_state or row.group == "Metrics" or "seed_generator_state" in row.key):
            row = replace(row, slots=tuple(slots[row.key]))
            look = (row.shape, row.layout, row.total, _slots_text(row))
            alike[tuple(_NUMBER.split(row.key)[::2]), _NUMBER.sub("", row.reason), look].append(row)
    return _with_small_rows_merged(list(map(_merged, alike.values())))


def _with_small_rows_merged(rows: list[_Row]) -> list[_Row]:
    """Merges the small replicated vectors, such as biases and norms, into one row."""
    limit = _SMALL_SHARE * sum(row.per_device for row in rows)
    small = [r for r in rows if r.reason == REPLICATED and len(r.shape) < 2 and r.total < limit]
    if len(small) < 2:
        return rows
    count = sum(row.count for row in small)
    merged = replace(_merged(small), key=f"{count} small vectors", count=1, shape=(), layout="")
    return [*(row for row in rows if row not in small), merged]


def _merged(rows: list[_Row]) -> _Row:
    return replace(
        rows[0],
        key=_common_text([row.key for row in rows]),
        reason=_common_text([row.reason for row in rows]),
        count=len(rows),
        total=sum(row.total for row in rows),
        per_device=sum(row.per_device for row in rows),
        slots=tuple(slot for row in rows for slot in row.slots),
    )


def _common_text(texts: list[str]) -> str:
    """Returns the texts as one, with a star for each number that differs."""
    pieces = zip(*map(_NUMBER.split, texts), strict=False)
    return "".join(same[0] if len(set(same)) == 1 else _starred(same) for same in pieces)


def _starred(numbers: tuple[str, ...]) -> str:
    return "_*" if all(number.startswith("_") for number in numbers) else "*"


def _slots_text(row: _Row) -> str:
    """Returns the bytes per device of a row's slots, and any layout unlike their weight's."""
    if not row.slots:
        return ""
    others = {slot.layout: None for slot in row.slots if row.layout not in ("", slot.layout)}
    held = format_bytes(sum(slot.per_device for slot in row.slots))
    return f"{held} as {', '.join(others)}" if others else held


def _table(rows: list[_Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in ("Key", "Shape", "Layout", "Rule"):
        table.add_column(title, overflow="fold")
    table.add_column("Bytes per device", justify="right")
    has_slots = any(row.slots for row in rows)
    if has_slots:
        table.add_column("Slots", justify="right")
    for row in rows:
        shape = f"{row.count} x {row.shape}" if row.count > 1 else row.shape
        cells = [row.key, shape if row.layout else "", row.layout, row.reason]
        cells += [format_bytes(row.per_device), *[_slots_text(row)] * has_slots]
        table.add_row(*map(plain, cells), style="" if row.per_device < row.total else "dim")
    return table


def _totals(rows: list[_Row], model: keras.Model) -> list[str]:
    lines = []
    for group in ("Weights", "Optimizer"):
        total = sum(row.total for row in rows if row.group == group)
        held = sum(row.per_device for row in rows if row.group == group)
        share = f" ({held / total:.0%})" if total else ""
        lines.append(f"{group}: {format_bytes(held)} per device, of {format_bytes(total)}{share}")
    if idle := idle_parameters(model):
        total = sum(math.prod(weight.shape) for weight in model.weights)
        lines.append(f"Parameters: {total:,} in total, {total - idle:,} active for each token")
    return lines


def _step_lines(model: keras.Model, policy: Policy | None) -> list[str]:
    if policy is None:
        return []
    paths = pipeline.describe(model, policy) + path_lines(paths_in(model), plain_paths_in(model))
    if not getattr(model, "compiled", False):
        return paths
    remat = model.train_function and layer_record(model).remat_choice
    lines = [f"Loss: {fusion.describe(model, policy)}", *[f"Rematerialized: {remat}"] * bool(remat)]
    return lines + paths


def _largest_replicated(rows: list[_Row]) -> list[str]:
    largest = [r for r in rows if r.per_device == r.total and r.group != "Metrics" and r.shape]
    least = _SMALL_SHARE * sum(row.per_device for row in rows)
    largest = sorted((row for row in largest if row.total >= least), key=lambda row: -row.total)
    lines = [f"  {row.key}  {format_bytes(row.total)}" for row in largest[:_LARGEST_SHOWN]]
    return ["Largest replicated variables:", *lines] if lines else []
