"""What only a GPU can show of deferred logits: another library's Triton kernel, and the host's waits."""

import pytest
import torch

from heads import VOCAB, assert_as_dense, beside_oracle, new_batch, new_head

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu


@triton.jit
def row_sum_kernel(logits, sums, pitch, columns, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(logits + tl.program_id(0) * pitch + lanes, lanes < columns, 0.0)))


class RowSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        sums = torch.empty(len(logits), dtype=logits.dtype, device=logits.device)
        row_sum_kernel[(len(logits),)](logits, sums, logits.stride(0), logits.shape[1], BLOCK=64)
        return sums

    @staticmethod
    def backward(ctx, gradient):
        return gradient[:, None].expand(-1, VOCAB)


def test_another_librarys_kernel_is_handed_dense_logits():
    head = new_head()
    with beside_oracle(head) as (patch, oracle, messages):
        assert_as_dense(lambda z, y: RowSums.apply((z / 2)[:, 1]), head, oracle, *new_batch())
    assert (patch.stats.declined, len(messages)) == ({"data_ptr needs dense logits": 1}, 1)


def test_a_served_step_reads_no_tensor_on_the_host():
    def step():
        logprobs = (head(hidden)[:, :-1] / 0.7).log_softmax(-1)
        picked = torch.stack([row.gather(-1, own[:, None]) for row, own in zip(logprobs, labels[:, 1:])])
        (picked.mean() + (logprobs.exp() * logprobs).sum(-1).mean()).backward()

    head, (hidden, labels) = new_head(), new_batch()
    with beside_oracle(head, logits="never") as (patch, _, _):
        step()
        served = patch.stats.served
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert patch.stats.served == served + 1
