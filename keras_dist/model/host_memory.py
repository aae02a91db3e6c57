"""Refuses to offload more than the host can hold."""

import psutil

from keras_dist.backends import backend
from keras_dist.backends.ownership import process_index
from keras_dist.backends.scopes import is_dry_run
from keras_dist.cluster import meetings
from keras_dist.core.errors import NoRoomError
from keras_dist.core.formatting import format_bytes
from keras_dist.model.policy import Policy


def check_room(policy: Policy, each: int, what: str) -> None:
    """`each` is the bytes that every device of this machine is yet to put on the host."""
    if is_dry_run():
        return  # This host may not be the job's.
    owners = map(backend().processes.owner_of, policy.abstract_mesh.devices)
    count = sum(meetings.node_of(x) == meetings.node_of(process_index()) for x in owners)
    if (needed := each * count) > (free := psutil.virtual_memory().available):
        raise NoRoomError(
            f"With offload={policy.offload!r}, {what} would take "
            f"{format_bytes(needed)} of this host's memory, and {format_bytes(free)} is free. Use "
            "keras_dist.optimizers.AdamW8bit, LoRA, more hosts, or less offloading.",
            needed,
            free,
        )
