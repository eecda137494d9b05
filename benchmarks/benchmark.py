"""For `kernels benchmark`, which uploads this file alone: forward and backward, beside eager torch with bf16 logits.

The peers and the errors are in race.py.
"""

from __future__ import annotations

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class LossHead(Benchmark):
    seed = 0

    def setup(self) -> None:
        tokens, width, vocab = (64, 64, 1024) if self.device == "cpu" else (4096, 2048, 128256)

        def head() -> tuple[Tensor, Tensor]:
            hidden, weight = (torch.randn(rows, width, device=self.device) for rows in (tokens, vocab))
            return hidden.bfloat16(), weight.mul_(width**-0.5).bfloat16()

        self.student, self.teacher = [operand.requires_grad_() for operand in head()], head()
        self.labels = torch.randint(vocab, (tokens,), device=self.device)
        self.advantages = torch.randn(tokens, device=self.device)

    def _with_backward(self, loss: Tensor) -> Tensor:
        torch.autograd.grad(loss, self.student)
        return loss.detach()

    def _eager_logprobs(self) -> Tensor:
        return torch.nn.functional.linear(*self.student).float().log_softmax(1)

    def benchmark_cross_entropy(self) -> None:
        self.out = self._with_backward(self.kernel.linear_cross_entropy(*self.student, self.labels).loss)

    def verify_cross_entropy(self) -> Tensor:
        return self._with_backward(torch.nn.functional.nll_loss(self._eager_logprobs(), self.labels))

    def benchmark_logprobs(self) -> None:
        logprobs = self.kernel.linear_logprobs(*self.student, self.labels).logprobs
        self.out = self._with_backward((logprobs * self.advantages).mean())

    def verify_logprobs(self) -> Tensor:
        logprobs = self._eager_logprobs().gather(1, self.labels[:, None])[:, 0]
        return self._with_backward((logprobs * self.advantages).mean())

    def benchmark_forward_kl(self) -> None:
        self.out = self._with_backward(self.kernel.linear_jsd(*self.student, *self.teacher, beta=0).loss)

    def verify_forward_kl(self) -> Tensor:
        teacher = torch.nn.functional.linear(*self.teacher).float().log_softmax(1)
        loss = torch.nn.functional.kl_div(self._eager_logprobs(), teacher, reduction="batchmean", log_target=True)
        return self._with_backward(loss)
