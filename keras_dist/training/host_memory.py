"""Refuses to offload more than the host can hold."""

import keras
import psutil

from keras_dist.backends import backend
from keras_dist.backends.ownership import process_index
from keras_dist.backends.scopes import is_dry_run
from keras_dist.cluster import meetings
from keras_dist.core.errors import NoRoomError
from keras_dist.core.formatting import format_bytes
from keras_dist.core.mesh import Placement
from keras_dist.model import placing
from keras_dist.model.inventory import with_future_slots
from keras_dist.model.policy import Policy
from keras_dist.model.sizes import shard_bytes


def check_slots(model: keras.Model, policy: Policy) -> None:
    """Call it before the optimizer is built."""
    with with_future_slots(model) as infos:
        slots = [info for info in infos if info.record.role == "slot"]
        placing.decide(slots, policy)
        mesh = policy.abstract_mesh
        each = sum(
            shard_bytes(x.variable, Placement(mesh, x.decision.spec)) for x in slots if x.decision
        )
    check_room(model, policy, each, "optimizer state")


def check_room(model: keras.Model, policy: Policy, each: int, what: str) -> None:
    """`each` is the bytes that every device of this machine is yet to put on the host."""
    if is_dry_run():
        return  # This host may not be the job's.
    owners = map(backend().processes.owner_of, policy.abstract_mesh.devices)
    count = sum(meetings.node_of(x) == meetings.node_of(process_index()) for x in owners)
    if (needed := each * count) > (free := psutil.virtual_memory().available):
        raise NoRoomError(
            f"With offload={policy.offload!r}, the {what} of {model.name!r} would take "
            f"{format_bytes(needed)} of this host's memory, and {format_bytes(free)} is free. Use "
            "keras_dist.optimizers.AdamW8bit, LoRA, more hosts, or less offloading.",
            needed,
            free,
        )
