"""The tests that `make test` leaves to `make sweep`, which keeps CI within half an hour.

Each repeats, for another model or setting, what a test that stays shows. They are given by
regular expressions for their ids, and for the backends on which they wait.
"""

import functools
import os
import re
import subprocess
from pathlib import Path

_ON_BOTH = [
    r"test_scenario_passes.*\[backup_of_own_parts",
    r"test_orbax_ignores_a_save_that_was_killed",
    r"test_causal_models\[(GPT2|Gemma)",
    r"test_bert",
    r"test_backbones\[Mixtral",
    r"test_quantized_weights_with_lora\[int8",
    r"test_tensor_axis_follows_types_equations_and_shapes\[2-24",
    r"test_trains_to_one_devices_numbers\[gpt2",
    r"test_resnet\[<lambda>",
    r"test_every_optimizer\[(Adadelta|Adagrad|Adamax|Ftrl|Lamb|Lion|Nadam|RMSprop)\]",
    r"test_axes_of_size_one_are_harmless\[sizes[01]",
    r"test_key_value_cache_is_sharded.*\[(GPT2|Gemma)",
    r"test_seed_gives_the_weights_of_one_device\[axes1",
]
_BY_BACKEND = {
    "jax": [],
    "tensorflow": [
        r"test_example_matches_one_device",
        r"test_sparse_gradients\[(sgd|adagrad)",
        r"test_trains_to_one_devices_numbers\[(recurrent|resnet)",
        r"test_restart_continues.*\[(arrays-epoch|unknown length|steps across)",
    ],
}


def is_thorough(test_id, backend):
    return any(re.search(pattern, test_id) for pattern in _ON_BOTH + _BY_BACKEND[backend])


@functools.cache
def commit_seed():
    """Each commit draws other samples, and always the same ones. SEED=n repeats another's."""
    if "SEED" in os.environ:
        return int(os.environ["SEED"])
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
    return int(subprocess.run(command, capture_output=True, check=False).stdout[:8] or b"0", 16)
