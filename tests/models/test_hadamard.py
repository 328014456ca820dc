import numpy as np
import pytest
import scipy.linalg

from harness.models import hadamard


@pytest.mark.parametrize("block", [2, 64, 512])
def test_transform_is_the_normalized_sylvester_matrix_on_each_block(block: int) -> None:
    values = np.random.default_rng(block).standard_normal((3, 2 * block))
    dense = np.kron(np.eye(2), scipy.linalg.hadamard(block)) / np.sqrt(block)
    np.testing.assert_allclose(hadamard.transform(values, block), values @ dense, atol=1e-12)


def test_only_what_upstream_rotates_is_folded() -> None:
    folded = ["token_embd.weight", "output.weight", "blk.12.ssm_out.weight", "blk.0.ffn_down_exps.weight"]
    plain = ["output_norm.weight", "blk.0.ssm_alpha.weight", "blk.0.ffn_gate_inp.weight", "blk.0.attn_q.bias"]
    assert [name for name in folded + plain if hadamard.is_folded_tensor(name)] == folded
