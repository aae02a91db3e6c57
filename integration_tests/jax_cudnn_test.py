"""Our choice of cuDNN, against the checks that JAX makes while it traces the kernel."""

import hypothesis
import jax
import pytest
from hypothesis import strategies as st
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from integration_tests.compile_only import shaped
from keras_dist.backends.jax.gpus import Gpu
from keras_dist.backends.jax.kernels import local_attention as kernels


def jax_accepts(operands, mask, how):
    def version(text):
        return tuple(map(int, text.split(".")))

    def loss(operands, mask):
        if mask is None:
            return kernels.cudnn_kernel(*operands, None, 0.5, how).sum()
        return kernels.by_kernel(kernels.cudnn_kernel, *operands, mask, 0.5, how).sum()

    gpu = how.gpu
    jax.clear_caches()  # A trace from another GPU would skip the checks.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_cudnn, "check_cudnn_version", lambda: gpu.cudnn_version)
        patch.setattr(jax_cudnn, "check_compute_capability", lambda x: gpu.capability >= version(x))
        patch.setattr(
            jax_cudnn, "is_cuda_compute_capability_equal", lambda x: gpu.capability == version(x)
        )
        try:
            jax.eval_shape(jax.grad(loss), operands, mask)
        except (NotImplementedError, ValueError):
            return False
    return True


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    lengths=st.tuples(*[st.sampled_from([64, 1024, 2, 30, 1, 1025])] * 2),
    width=st.sampled_from([64, 128, 256, 8, 20, 136, 264]),
    groups=st.sampled_from([1, 4]),
    dtype=st.sampled_from(["bfloat16", "float16", "bfloat16", "float32"]),
    has_mask=st.booleans(),
    capability=st.sampled_from([(9, 0), (8, 0), (8, 9), (10, 0), (10, 3)]),
    version=st.sampled_from([91200, 91000]),
)
def test_choice_equals_jaxs_checks(lengths, width, groups, dtype, has_mask, capability, version):
    rows, columns = lengths
    key = shaped(2, columns, groups, width, dtype=dtype)
    operands = shaped(2, rows, 4, width, dtype=dtype), key, key
    mask = shaped(2, 1, 1, columns, dtype="bool") if has_mask else None
    how = kernels.Options(True, None, "gpu", gpu=Gpu(capability, version, can_run=True))
    assert kernels.suits_cudnn(*operands, None, how) == jax_accepts(operands, mask, how)


@pytest.mark.parametrize(
    ("capability", "soft_cap", "bias"), [((7, 5), None, None), ((9, 0), 2, None), ((9, 0), None, 1)]
)
def test_what_jax_would_let_through_to_fail_later_is_refused(capability, soft_cap, bias):
    query = key = shaped(2, 8, 4, 64, dtype="bfloat16")
    how = kernels.Options(False, soft_cap, "gpu", gpu=Gpu(capability, 91200, can_run=True))
    assert not kernels.suits_cudnn(query, key, key, bias, how)
