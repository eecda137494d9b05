"""Four processes that run one call at a time, and the comparison of a sharded call with the oracle.

They share the GPU and use NCCL. Without a GPU they use gloo.
"""

import contextlib
import dataclasses
import datetime
import io
import multiprocessing.connection
import traceback
from unittest import mock

import torch
import torch.distributed as dist

from garbage import freeze_imports
from harness import DEVICE, assert_fields, assert_gradients, call, expect, gradients, leaves, randn, same_bits
from processes import HANG_SECONDS

RANKS = 4
VOCAB_DIMS = {"weight": 0, "bias": 0, "low_weight": 0, "teacher_weight": 0, "teacher_bias": 0, "logits": -1}
VOCAB_DIMS["teacher_logits"] = -1
COLLECTIVES = ("all_reduce", "all_gather_single", "all_gather_into_tensor", "reduce_scatter_single")
COLLECTIVES += ("reduce_scatter_tensor",)


def sharing_one_gpu(rank):
    """Returns a rank's variables. NCCL wants a GPU for each rank of a host, so each rank claims to be a host itself.

    NCCL then connects them over loopback. That shows whether the collectives are right, and not how fast they are.
    """
    variables = dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_MAX_NCHANNELS"), "1")
    return variables | {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NVLS_ENABLE": "0"}


def _send(pipe, value):
    """As bytes: a tensor sent as it is would share memory among the ranks."""
    torch.save(value, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(rank, store, pipe):
    import conftest

    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(not conftest.HAS_GPU)
    if conftest.HAS_TRITON and not conftest.HAS_GPU:
        conftest.speed_up_the_interpreter()
    if conftest.HAS_GPU:
        torch.cuda.set_device(0)
    backend = "cpu:gloo,cuda:nccl" if conftest.HAS_GPU else "gloo"
    dist.init_process_group(backend, store.as_uri(), datetime.timedelta(seconds=HANG_SECONDS), RANKS, rank)
    # The last ranks, so that a rank's number in its group is not the one in the world.
    groups = {size: dist.new_group(list(range(RANKS - size, RANKS))) for size in (1, 2, 4)}
    while True:
        size, function, arguments = _receive(pipe)
        freeze_imports()
        try:
            _send(pipe, (function(groups[size], *arguments), None))
        except Exception:
            _send(pipe, (None, traceback.format_exc()))


class Ranks:
    """A failure may leave a rank inside a collective, so all start again after one. They get `variables` too."""

    def __init__(self, new_folder, **variables):
        self.new_folder, self.variables, self.processes, self.pipes = new_folder, variables, [], []

    def start(self):
        context, store = multiprocessing.get_context("spawn"), self.new_folder() / "store"
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, store, theirs), daemon=True))
            with mock.patch.dict("os.environ", sharing_one_gpu(rank) | self.variables):
                self.processes[-1].start()
            theirs.close()

    def close(self):
        for process in self.processes:
            process.kill()
        self.processes, self.pipes = [], []

    def run(self, size, function, *arguments):
        """What `function(group, *arguments)` returns on each rank of a group."""
        if not self.processes:
            self.start()
        pipes, results = self.pipes[-size:], {}
        try:
            for pipe in pipes:
                _send(pipe, (size, function, arguments))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                for pipe in multiprocessing.connection.wait(waiting):
                    results[pipe], failure = _receive(pipe)
                    assert failure is None, f"rank {pipes.index(pipe)}: {failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]


@contextlib.contextmanager
def on_the_cpu(ranks):
    """Yields ranks that see no GPU, for libraries that need more than torch on one, such as Transformer Engine.

    Beside a GPU they take the torch backend, since such a machine's NumPy need not suit Triton's interpreter.
    """
    if DEVICE.type == "cpu":
        yield ranks
        return
    with contextlib.closing(Ranks(ranks.new_folder, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")) as others:
        yield others


def own_part(name, value, rank, size, sequence_parallel):
    if name in VOCAB_DIMS:
        return value.chunk(size, VOCAB_DIMS[name])[rank]
    if sequence_parallel and name.endswith("hidden"):
        return value.tensor_split(size)[rank]
    return value


def unequal_part(name, value, start, stop):
    return value.detach().narrow(VOCAB_DIMS[name], start, stop - start).requires_grad_(value.requires_grad)


def own_inputs(group, inputs, sequence_parallel=False):
    """An entry "edges" in `inputs` lists where the ranks' unequal slices start and end."""
    if "edges" in inputs:
        start, stop = inputs["edges"][group.rank() : group.rank() + 2]
        others = {name: value for name, value in inputs.items() if name not in ("edges", *VOCAB_DIMS)}
        slices = {name: unequal_part(name, inputs[name], start, stop) for name in VOCAB_DIMS if name in inputs}
        return own_inputs(group, others, sequence_parallel) | slices | {"vocab_start": start}
    return {
        name: own_part(name, value.detach(), group.rank(), group.size(), sequence_parallel).requires_grad_(
            value.requires_grad
        )
        if torch.is_tensor(value)
        else value
        for name, value in inputs.items()
    }


@contextlib.contextmanager
def logged_collectives(log):
    """Appends each one's kind, and how many elements this rank puts in."""

    def logged(name, real):
        def collective(*tensors, **options):
            log.append((name, tensors[-1].numel()))
            return real(*tensors, **options)

        return collective

    with contextlib.ExitStack() as stack:
        for name in COLLECTIVES:
            if hasattr(dist, name):
                kind = "_".join(name.split("_")[:2])
                stack.enter_context(mock.patch.object(dist, name, logged(kind, getattr(dist, name))))
        yield


@dataclasses.dataclass
class Outcome:
    result: object
    gradients: dict
    forward: list
    backward: list


def one_rank(group, name, inputs, upstream, options):
    inputs, outcome = own_inputs(group, inputs, options.get("sequence_parallel", False)), Outcome(None, {}, [], [])
    if options.get("backend") == "mixed":
        options = options | {"backend": ("torch", "triton")[group.rank() % 2]}
    with logged_collectives(outcome.forward):
        outcome.result = call(name, inputs, **options, vocab_group=group)
    if leaves(inputs):
        with logged_collectives(outcome.backward):
            outcome.gradients = gradients(outcome.result, upstream, inputs)
    return outcome


def joined(outcomes, sequence_parallel=False):
    """The whole inputs' gradients. Those of an input that every rank holds must agree to the bit."""
    whole = {}
    for name, first in outcomes[0].gradients.items():
        parts = [outcome.gradients[name] for outcome in outcomes]
        if name in VOCAB_DIMS or (sequence_parallel and name.endswith("hidden")):
            whole[name] = torch.cat(parts, VOCAB_DIMS.get(name, 0))
        else:
            assert all(same_bits(part, first) for part in parts), name
            whole[name] = first
    return whole


def compare(ranks, size, name, inputs, differentiate=None, *, atol=1e-4, error=None, **options):
    """`harness.compare` on `size` ranks, which must all get the same result from the same collectives."""
    upstream = differentiate or ("logprobs" if name.endswith("logprobs") else "loss",)
    if not isinstance(upstream, dict):
        shapes = expect(name, inputs, {}, **options)[0]
        upstream = {key: randn(*getattr(shapes, key).shape) for key in upstream}
    expected, expected_gradients = expect(name, inputs, upstream, **options)
    outcomes = ranks.run(size, one_rank, name, inputs, upstream, options)
    first = outcomes[0]
    for outcome in outcomes:
        assert (outcome.forward, outcome.backward) == (first.forward, first.backward)
        assert_fields(outcome.result, expected, atol)
        for field, value in vars(first.result).items():
            if torch.is_tensor(value) and options.get("backend") != "mixed":
                assert value.device.type == DEVICE.type
                assert same_bits(getattr(outcome.result, field), value), field
    whole = joined(outcomes, options.get("sequence_parallel", False))
    if expected_gradients:
        assert_gradients(whole, expected_gradients, inputs, error)
    return first, whole
