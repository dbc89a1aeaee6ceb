"""The numeric tests again: on RDNA 4, and with dot products that round as badly as a GPU's may."""

import pytest

from harness.suite import run_numeric

pytestmark = pytest.mark.stand_in

# Each kind of kernel that has matrix or dot instructions.
PRODUCTS = [
    "test_attention.py::test_head_sizes[1-64-64]",
    "test_attention.py::test_head_sizes[0-20-36]",
    "test_block_quantized.py::test_matmul[4096-24-4-128-packed-float16]",
    "test_block_quantized.py::test_one_row_streams_and_many_use_matrix_cores",
    "test_byte_products.py::test_padding_is_the_zero_point[32-1-1]",
    "test_candidates.py::test_what_few_defaults_have[gemm-direct=true waves_n=2]",
    "test_contraction.py::test_convolutions[x0-w0-attributes0-float16]",
    "test_contraction.py::test_one_session_serves_every_size[float16]",
    "test_experts.py::test_quantized[float16-interleaved-4-32-None]",
    "test_group_query_attention.py::test_prompt_chunk_and_decode[{'size': 128}-float16]",
    "test_linear_attention.py::test_a_prompt_of_halves_goes_through_matrix_cores_even_if_its_keys_repeat",
]
OTHERS = [
    "test_attention.py::test_attention_in_float32_or_with_wide_heads_stores_no_scores[float32-80-34]",
    "test_contraction.py::test_other_types[float64]",
    "test_ordering.py::test_cumulative_sums[int64]",
    "test_ordering.py::test_top_k_keeps_ties_in_order[0-float32]",
    "test_recurrent.py::test_padded_sequences[GRU-float16-settings2]",
    "test_reduction.py::test_normalisations[float16]",
    "test_windows.py::test_unpooling_and_norm_pooling",
]


def gpu(arch, rounding):
    return {"HIP_EP_SIM_ARCH": arch, "HIP_EP_SIM_ROUNDING": rounding}


def test_a_sample_on_rdna4():
    run_numeric(gpu("gfx1201", "nearest"), *PRODUCTS, *OTHERS)


def test_a_sample_with_pessimistic_rounding():
    run_numeric(gpu("gfx1151", "pessimistic"), *PRODUCTS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "rounding"), [("gfx1201", "nearest"), ("gfx1201", "pessimistic"), ("gfx1151", "pessimistic")]
)
def test_the_numeric_suite(arch, rounding):
    run_numeric(gpu(arch, rounding), "-n", "auto", ".")
