"""A table of where a model's variables lie."""

from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Table

from keras_dist.layout import placing
from keras_dist.layout.inventory import check_is_layer, is_built, with_future_slots
from keras_dist.layout.policy import Policy, Subject, active_policy
from keras_dist.layout.sizes import variable_bytes
from keras_dist.layout.tensor_layout import placement_of
from keras_dist.specs.export import export
from keras_dist.specs.mesh import Placement
from keras_dist.specs.problems import format_bytes
from keras_dist.specs.spec import to_public, used_axes, whole
from keras_dist.tools.printing import plain, show

_LARGEST_SHOWN = 5


@dataclass(frozen=True)
class _Row:
    key: str
    group: str
    shape: tuple[int, ...]
    layout: str
    reason: str
    total: int
    per_device: int


@export
def summary(model: Any) -> None:
    """Prints each variable's layout, the rule that chose it, and its bytes per device.

    Slots that the optimizer has yet to make are listed, and not allocated. A model that is not
    sharded yet is shown as the current distribution will shard it at its first step.
    """
    check_is_layer(model)
    if not is_built(model):
        raise ValueError(
            f"The model {model.name!r} has no weights yet. Build it, or call it on a batch, first."
        )
    own = placing.remembered_policy(model)
    policy = own or active_policy()
    if own is not None:
        placing.settle(model, own)
    with with_future_slots(model) as subjects:
        if policy is not None:
            placing.decide(subjects, policy)
        rows = [_row(subject, policy, is_planned=own is None) for subject in subjects]
    where = "not distributed" if policy is None else f"{type(policy).__name__} on {policy.grid}"
    when = ", from its first step" if policy and not own else ""
    show(plain(f"{model.name}: {where}{when}", "bold"), _table(rows), *_totals(rows))


def _row(subject: Subject, policy: Policy | None, *, is_planned: bool) -> _Row:
    choice, placement = subject.choice, placement_of(subject.variable)
    if policy and choice and (is_planned or placement is None):
        placement = Placement(policy.grid, choice.spec)
    spec = placement.spec if placement else whole(len(subject.shape))
    reason = choice.reason if choice else ""
    if choice and choice.asked:
        reason += f" (uneven: asked {to_public(choice.asked)})"
    group = "Weights" if subject.record.role in ("weight", "foreign") else "Optimizer"
    total = variable_bytes(subject.variable)
    return _Row(
        subject.key,
        "Metrics"
        if subject.record.role == "state" and subject.key.startswith("metrics/")
        else group,
        subject.shape,
        str(to_public(spec)),
        reason,
        total,
        total // placement.mesh.count(used_axes(spec)) if placement else total,
    )


def _table(rows: list[_Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Key", "Shape", "Layout", "Rule"):
        table.add_column(title, overflow="fold")
    table.add_column("Bytes per device", justify="right")
    for row in rows:
        style = "" if row.per_device < row.total else "dim"
        cells = (row.key, row.shape, row.layout, row.reason, format_bytes(row.per_device))
        table.add_row(*map(plain, cells), style=style)
    return table


def _totals(rows: list[_Row]) -> list[Any]:
    lines = []
    for group in ("Weights", "Optimizer"):
        total = sum(row.total for row in rows if row.group == group)
        held = sum(row.per_device for row in rows if row.group == group)
        share = f" ({held / total:.0%})" if total else ""
        lines.append(f"{group}: {format_bytes(held)} per device, of {format_bytes(total)}{share}")
    left_whole = [row for row in rows if row.per_device == row.total and row.group != "Metrics"]
    left_whole = sorted((row for row in left_whole if row.shape), key=lambda row: -row.total)
    if left_whole:
        lines.append("Largest variables left whole:")
        lines += [f"  {row.key}  {format_bytes(row.total)}" for row in left_whole[:_LARGEST_SHOWN]]
    return list(map(plain, lines))
