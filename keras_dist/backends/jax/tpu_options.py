"""What the TPU compiler is told about a step."""

import os
from typing import Any

_WEIGHTS_OF_A_DEEP_MODEL = 64
_NEVER_MIB = 2**20


def tpu_options(weight_count: int, memory_limit: int | None) -> dict[str, Any]:
    # Else a large product may become a loop over a weight's shards. Such loops keep much more
    # alive, and round their partial sums to bfloat16.
    defaults: dict[str, Any] = {"xla_jf_spmd_threshold_for_windowed_einsum_mib": _NEVER_MIB}
    if weight_count >= _WEIGHTS_OF_A_DEEP_MODEL:
        # Like layers call one copy of their code, which halves the compiler's time and host memory.
        defaults["xla_tpu_enable_deduplicated_calls"] = "ENABLED"
    users_own = os.environ.get("LIBTPU_INIT_ARGS", "")
    options = {name: value for name, value in defaults.items() if name not in users_own}
    if memory_limit:
        # The compiler's own count of the peak is about 1% lower than the one that it reports.
        options["xla_tpu_max_hbm_size_mib"] = int(0.98 * memory_limit / 2**20) or 1
    return options
