"""The tests that `make test` leaves to `make sweep`, which keeps CI short.

Most repeat, for another model, setting or backend, what a test that stays shows. A few run whole
jobs. They are given by regular expressions for their ids, and for the backends on which they wait.
"""

import functools
import os
import re
import subprocess
from pathlib import Path

_ON_BOTH = [
    r"auto_parallel_test.*one_devices_numbers\[(gpt2|recurrent|resnet)",
    r"test_axes_of_size_one_are_harmless\[sizes[013]",
    r"test_backbones\[Mixtral",
    r"test_batch_that_does_not_divide\[70",
    r"test_bert",
    r"test_causal_models\[(GPT2|Gemma)",
    r"test_distributions\[(model-first|one)",
    r"test_every_optimizer\[(Adadelta|Adagrad|Adamax|Ftrl|Lamb|Lion|Nadam|RMSprop)\]",
    r"test_key_value_cache_is_sharded.*\[(GPT2|Gemma)",
    r"test_launching_the_script_for_many_hosts",
    r"test_layer_with_a_region_trains.*\[experts",
    r"test_orbax_ignores_a_save_that_was_killed",
    r"test_quantized_weights_load_into_a_preset",
    r"test_quantized_weights_with_lora",
    r"test_recurrent_with_masks",
    r"test_resnet\[<lambda>",
    r"test_scenario_passes.*\[(backup_of_own_parts|lean_step|\w+:automatic)",
    r"test_scenario_passes.*\[(files|shuffling|sources):fully_sharded",
    r"test_scenario_passes.*\[own_parts:model_parallel",
    r"test_seed_gives_the_weights_of_one_device\[axes1",
    r"test_tensor_axis_follows_types_equations_and_shapes\[2-24",
    r"test_example_matches_one_device",
    r"schedulers_test.*under_(slurm|open_mpi)",
    r"test_training_survives_kills_and_preemption",
    r"test_export_and_weights_leave",
    r"test_wheel_works_outside_the_checkout",
    r"test_demo_fits_on_a_screen|test_smollm2_resumes",
    r"test_compile_options\[options2",
    r"test_dry_run_of_a_preset_reads_no_weights",
    r"test_launcher_gives_each_process_its_own_gpus\[[23]",
    r"test_preset_and_lora_round_trip",
    r"test_backbones\[ViT",
    r"test_head_gives_one_devices_numbers\[(untied|dense|softmax|capped|frozen|quantized)",
    r"test_under_every_distribution_with_rows.*\[(data parallel|replicas|automatic)",
    r"test_one_of_two_outputs|test_loss_with_no_reduction",
    r"test_whatever_else_reads_the_logits.*\[(own|does not)",
    r"test_causal_lm_with_its_default_metric\[(Llama|GPT2)",
    r"test_compiled_step_holds_no_logits\[fsdp\]",
    r"test_full_remat_gives_one_devices_numbers\[(shared|flat|chain|nested)",
    r"test_like_blocks_compile_as_one.*\[plain",
    r"test_auto_computes_again_only_what_it_must\[automatic",
    r"test_function_selects_layers|test_larger_batch_is_fitted_again",
    r"test_family_takes_the_path|expert_families_test|test_long_context_example",
    r"test_context_combines.*\[(alone|three|data|automatic)|test_context_with_remat",
    r"test_generate_under_a_context|test_lengths_that_vary|test_layer_along.*\[(lstm|pooling)",
    r"test_layer_trains_as_the_definition_does\[(?!experts\])|test_plan_chooses_to_split",
    r"test_layer_saves_and_loads_in_mixed|test_load_is_logged|test_experts_that_do_not",
    r"test_layer_equals_the_definition.*\[(3-1|4-4|16-2)",
    r"test_op_equals_the_formula\[(?!packed-context|bias-2d|cross-context)",
    r"test_keras_layer_has_one_devices.*\[(dot|grouped|window)|test_what_still.*\[(sorted|ret)",
    r"test_softmax_over_padding.*\[(fsdp|tensor|zero|auto)|see_no_padding\[(?!options)",
    r"test_lora_and_quantization|test_files_and_moves.*\[(m.keras|backup|orbax)",
    r"test_padded_vocabulary.*\[fsdp|test_step_moves_only.*\[(rows|replicas)|test_plan_pads",
    r"search_test.*(one_sequence|expert_axis|nothing_fits|limit_makes)|test_search_from_a_shell",
    r"test_scenario_passes.*\[(one_sequence|experts_across|padded_table)",
]
_BY_BACKEND = {
    "jax": [
        r"test_either_library_alone.*\[(?!tokamax-odd|cudnn-both)",
        r"test_mask_reaches_a_kernel.*\[(?!odd|window|encoder|packed w|prefix|bias|capped)",
        r"test_kernel_under_a_context_axis\[(odd|bias)|test_keras_layer_takes.*\[(?!dropout)",
        r"test_family_takes_a_kernel.*\[(?!GptOss)|test_dense_masks_and_scores.*\[prefix",
        r"test_right_kernel_passes.*\[(?!4\]|7\])|test_tpu_kernels_pass.*\[(?!1\]|6\])",
        r"test_attention_equals_the_formula\[(?!window-context)|test_layer_has_one_devices_gradients\[(?!packed)",
        r"test_family_has_one_devices_gradients\[(?!Gemma)|definitions_gradients\[even",
        r"test_llama_has_one_causal.*\[tensor|test_keras_layer_lowers.*\[(padded|dropout)",
        r"test_float8_model_gets.*\[l4|grouped_matmul_from_hopper_on\[a100|only_the_needed_rows.*even",
        r"test_tpu_kernel_equals_the_formula\[(causal|cross|both|window)|test_tokamax_lowers.*\[40",
        r"auto_parallel_test.*one_devices_numbers\[(llama|manual region)",
        r"test_backbones\[ResNet",
        r"test_half_precision_attention_compiles\[t4",
        r"test_compile_options\[options1",
        r"test_llama_example_finds_its_step",
        r"test_repeated_layers_share_decisions",
        r"test_short_batch_needs_no_more_memory\[DataParallel",
        r"test_several_inputs_and_outputs",
        r"test_resnet",
        r"test_quantizing_outside_the_scope|test_refused_layout_does_not_cost|test_lists_merged",
        r"test_dimension_that_would_be_much_padding_stays|test_single_batches_and_eager_calls\[8",
        r"test_distributions\[(data|three)|test_stateful_recurrence|test_control_flow",
        r"test_scenario_passes.*\[(lone_calls:fully|loops_and_regions)",
        r"test_every_gpu_compiles.*\[(a100-40gb|h200|l4)",
        r"test_restart_continues.*\[(arrays-epoch|tf.data|workers|steps across)",
        r"test_every_optimizer\[(AdamW|SGD|ScheduleFree)",
        r"test_full_remat_gives_one_devices_numbers\[(tuned|peeking)",
        r"test_head_gives_one_devices_numbers\[einsum|test_causal_lm_with_its_default_metric",
        r"auto_parallel_test.*one_devices_numbers\[(masked|nested)",
        r"test_report_says_what_it_compiled_for|test_command_line_tells_a_model",
        r"test_layer_with_a_region_trains|test_llama_block_has_two_all_reduces_forward\[2",
        r"test_head_gives_one_devices_numbers\[lora|test_loss_scaling_in_half",
        r"test_key_value_cache_is_sharded|test_model_and_plan_go_on|test_data_sources",
        r"test_scenario_passes.*\[nested_loops",
        r"test_batch_that_does_not_divide\[65|test_half_precision_attention_compiles.*32-1",
    ],
    "tensorflow": [
        r"test_another_backend_gets_a_clear_error",
        r"test_causal_models\[Llama",
        r"auto_parallel_test.*one_devices_numbers\[llama",
        r"test_resumed_run_has_the_losses.*\[sgd-False",
        r"test_gradient_tape_loop\[(model|nothing)",
        r"test_keras_hubs_own_layout_map",
        r"test_launcher_",
        r"test_orbax_restores_repeated_paths.*\[unnamed",
        r"test_restart_continues.*\[(?!arrays-4-5|tf.data-4-5)",
        r"test_resumed_run_has_the_losses.*\[adamw",
        r"test_scenario_passes.*\[(shuffling|lone_calls:fully|only_own)",
        r"test_sparse_gradients\[(sgd|adagrad)",
        r"test_tensor_axis_follows_types_equations_and_shapes",
        r"test_tensor_parallel_step_gathers_no_weight\[GPT2",
        r"test_weights_are_sharded_as_the_limit_falls",
        r"test_without_a_distribution_results_are_bit_identical",
        r"auto_parallel_test.*one_devices_numbers\[(manual region|nested)",
        r"test_head_gives_one_devices_numbers\[(einsum|lora)|test_loss_scaling_in_half",
        r"test_causal_lm_with_its_default_metric|test_under_every_distribution_with_rows",
        r"test_full_remat_gives_one_devices_numbers\[(unlike|tuned|peeking|summing)",
        r"test_auto_computes_again|test_head_gives_one_devices_numbers\[odd|test_rematerialization",
        r"test_lora_factors_follow_their_kernel|test_ctrl_c_at_any_time|test_python_snippets",
        r"test_saving_removes_what|test_model_and_plan_go_on|test_sigterm_in_an_epochs_last_step",
        r"test_bad_file_or_full_disk.*\[m.(h5|keras)|test_remote_path|test_save_in_several_files",
        r"test_later_steps_keep_the_plan|test_callbacks_may_evaluate|test_batch_that_outgrows",
        r"test_predict_plans_again|auto_parallel_test.*one_devices_numbers\[masked",
        r"test_distributions\[(zero|fsdp)|test_single_batches_and_eager_calls\[3|test_gan_with",
        r"test_backup_restores_onto|test_files_load_onto.*weights|test_model_remembers_its",
        r"test_every_optimizer\[(options|Adafactor|AdamW|Multi|Muon|ScheduleFree)",
        r"test_scenario_passes.*\[(own_parts|one_process|caught_exit|lone_calls|disagreements)",
        r"test_key_value_cache_is_sharded|test_several_slices|test_rule_on_a_slot",
        r"test_short_scores.*transformer",
        r"test_context_combines|test_keras_layer_has_one_devices|test_more_than_ten.*13",
        r"test_only_active_parameters|test_winner_that_does_not_fit",
        r"test_optimizer_built_for_the_map|test_threads_predict.*auto|test_repeated_paths_get",
    ],
}


# Between them, these use the internals of Keras and JAX that differ most between versions.
_ON_OTHER_VERSIONS = [
    r"(jax_cudnn|printing|released_files)_test|plain_python_test.*(pickles|nan_in|threads)",
    r"test_resumed_run_has_the_losses.*\[adamw-True|test_logs_follow_from_the_clock",
    r"test_argmax_over_split|test_step_that_fails_for_one_row",
    r"checkpoints_test.*(orbax_gives|restart_continues.*arrays|weights_in_several_files)",
    r"test_compile_options\[options0|test_convolution_gradients|test_distributions\[2d",
    r"test_every_step_compiles_for_gpus\[2-(fully|auto)|test_report_has_the_bytes",
    r"test_full_remat_gives_one_devices_numbers\[busy|test_like_blocks_compile.*\[summing",
    r"test_head_gives_one_devices_numbers\[tied",
    r"test_region_of_a_functional_model|one_devices_numbers\[mlp",
    r"test_op_equals_the_formula\[bias-2d|test_users_see_only|over_padding.*rules",
    r"test_tpu_kernel_equals_the_formula\[prefix|test_mask_reaches_a_kernel.*\[(packed w|capped)",
    r"test_check_passes_with_no_other_library",
    r"test_keras_layer_lowers|test_tokamax_lowers|grouped_matmul_from_hopper|test_estimate_shows",
    r"test_scenario_passes.*\[(files|orbax|idle_watcher)",
]


def checks_versions(test_id):
    return any(re.search(pattern, test_id) for pattern in _ON_OTHER_VERSIONS)


def is_thorough(test_id, backend):
    return any(re.search(pattern, test_id) for pattern in _ON_BOTH + _BY_BACKEND[backend])


@functools.cache
def commit_seed():
    """Each commit draws other samples, and always the same ones. SEED=n repeats another's."""
    if "SEED" in os.environ:
        return int(os.environ["SEED"])
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
    return int(subprocess.run(command, capture_output=True, check=False).stdout[:8] or b"0", 16)
