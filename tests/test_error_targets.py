"""The error that the README promises, on the benchmark's inputs."""

import dataclasses

import pytest
import torch

import jobs
import providers
from harness import DEVICE


@pytest.mark.parametrize("name", ["error-spread-3", "error-spread-10", "error-near-certain"])
def test_error_against_fp64(backend, name):
    job = jobs.JOBS[name]
    if backend == "triton" and DEVICE.type == "cpu":
        job = dataclasses.replace(job, tokens=256, width=256, vocab=8000)
    inputs = jobs.make_inputs(job, DEVICE)
    answer = providers.run(lambda: providers.ours(job, inputs, backend), job, inputs)
    logprob_error, gradient_error = jobs.errors(answer, jobs.exact_answer(job, inputs))
    assert logprob_error <= 2e-4
    assert gradient_error <= 4e-3
    assert answer.gradients[0].any(1).all()


def test_rounded_logits_would_fail():
    job = dataclasses.replace(jobs.JOBS["error-spread-10"], tokens=256, width=256, vocab=8000)
    inputs = jobs.make_inputs(job, DEVICE)

    def rounded():
        log_p = (inputs.rows.float() @ inputs.weight.float().T).bfloat16().float().log_softmax(1)
        return (torch.gather(log_p, 1, inputs.labels[:, None])[:, 0],)

    logprob_error, gradient_error = jobs.errors(providers.run(rounded, job, inputs), jobs.exact_answer(job, inputs))
    assert logprob_error > 1e-2
    assert gradient_error > 1e-2
