"""Works out which dimensions of a DTensor's mesh split a call's vocabulary and its tokens, and takes local shards."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import checks as check
from .checks import is_dtensor
from .sharding import check_group, vocab_size_within


def _sharded_dim(value: Any, mesh_dim: int) -> int | None:
    dim = getattr(value.placements[mesh_dim], "dim", None)
    return None if dim is None else dim % value.ndim


def _splits_tokens(rows: Any, mesh_dim: int) -> bool:
    return is_dtensor(rows) and _sharded_dim(rows, mesh_dim) not in (None, rows.ndim - 1)


def _check_mesh(name: str, value: Any, mesh: Any) -> None:
    if value.device_mesh != mesh:
        raise ValueError(f"{name} must be on {mesh} with the other DTensors, got {value.device_mesh}")


class Layout:
    """`split` has the keywords that tell the local call how the vocabulary is split."""

    def __init__(self, head: Any, rows: Any, vocab_dim: int | None, reduces: bool, split: dict[str, Any]) -> None:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        mesh = self._mesh = head.device_mesh
        self._dtensor, self.tokens, self.split = DTensor, rows.shape[:-1], split
        self._split_rows, self._has_all_tokens = None if vocab_dim is None else head.shape[0], is_dtensor(rows)
        token_dims = [dim for dim in range(mesh.ndim) if dim != vocab_dim and _splits_tokens(rows, dim)]
        self.splits_tokens = bool(token_dims)
        self.shards: list[tuple[Tensor, Tensor]] = []  # These are the caller's DTensors, each with its local view.

        def placements(of_vocab: Any, of_tokens: Any = None, of_others: Any = None) -> list[Any]:
            """`of_tokens` defaults to the placement of `rows`, and `of_others` to Replicate."""
            known = {dim: rows.placements[dim] if of_tokens is None else of_tokens for dim in token_dims}
            others = Replicate() if of_others is None else of_others
            return [
                of_vocab if dim == vocab_dim else known.get(dim, others if mesh.size(dim) > 1 else Replicate())
                for dim in range(mesh.ndim)
            ]

        # Plain hidden states do not show whether the ranks of another dimension hold the same tokens. The average of
        # their gradients is right either way: it is the gradient of the call, or that of data parallelism.
        repeated = None if self._has_all_tokens else Partial("avg")
        self._tokens, self._logits = placements(Replicate()), placements(Shard(rows.ndim - 1))
        self._tokens_grad = placements(Replicate(), None, repeated)
        self._states_grad = placements(Replicate() if reduces else Partial(), None, repeated)
        self._head, self._head_grad = placements(Shard(0), Replicate()), placements(Shard(0), Partial(), repeated)
        self._sums, self._whole = placements(Replicate(), Partial()), placements(Replicate(), Replicate())
        self._whole_grad = placements(Replicate(), Partial(), repeated)
        self._seeds = placements(Replicate(), Replicate(), Partial("max"))

    def _shard(self, name: str, value: Any, placements: list[Any], grad_placements: list[Any] | None = None) -> Any:
        if not is_dtensor(value):
            return value
        _check_mesh(name, value, self._mesh)
        if list(value.placements) != placements:
            return value.redistribute(self._mesh, placements).to_local(grad_placements=grad_placements)
        local = value.to_local(grad_placements=grad_placements)
        self.shards.append((value, local))
        return local

    def states(self, name: str, value: Any) -> Any:
        return self._shard(name, value, self._tokens, self._states_grad)

    def head(self, name: str, value: Any) -> Any:
        # Local shards of different heads may differ on one rank alone, and the others would then wait for it.
        if is_dtensor(value) and self._split_rows is not None:
            check.shape(name, value, (self._split_rows, *value.shape[1:]), "since it is split as weight is")
        return self._shard(name, value, self._head, self._head_grad)

    def per_token(self, name: str, value: Any) -> Any:
        if self._has_all_tokens:
            check.shape(name, value, (*self.tokens, *value.shape[len(self.tokens) :]), "which starts with the tokens'")
        return self._shard(name, value, self._tokens, self._tokens_grad)

    def common(self, name: str, value: Any) -> Any:
        """Returns all of a tensor that every token shares. One without a gradient may be on any mesh."""
        return self._shard(name, value, self._whole, self._whole_grad) if value.requires_grad else value.full_tensor()

    def check_plain(self, name: str, value: Any) -> None:
        """Refuses a plain tensor that the tokens of several ranks share, if it would get only one rank's gradient."""
        is_plain = isinstance(value, Tensor) and not is_dtensor(value)
        if self.splits_tokens and is_plain and value.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} requires grad and the mesh splits the tokens, so it must be a DTensor. A plain tensor would "
                "get the gradient of this rank's tokens alone"
            )

    def logits(self, value: Any) -> Any:
        return self._shard("logits", value, self._logits)

    def weight_grad(self, value: Any) -> Any:
        """Backward adds to the buffer where it lies, so it cannot be redistributed."""
        if list(value.placements) != self._head_grad:
            raise ValueError(f"weight_grad must be placed as dW is, {self._head_grad}, got {list(value.placements)}")
        return self._shard("weight_grad", value, self._head_grad)

    def scores(self, own: Tensor) -> Any:
        shape = (*self.tokens, *own.shape[len(self.tokens) :])
        stride = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        return self._dtensor.from_local(own, self._mesh, self._tokens, shape=torch.Size(shape), stride=stride)

    def replicated(self, value: Tensor) -> Any:
        return self._dtensor.from_local(value, self._mesh, self._whole)

    def partial(self, own: Tensor) -> Any:
        return self._dtensor.from_local(own, self._mesh, self._sums)

    def total(self, own: Tensor) -> Tensor:
        """Returns the sum over the ranks that split the tokens."""
        return self.partial(own).full_tensor()

    def shared_seed(self, own: Tensor) -> Tensor:
        """Returns the same one of their seeds to all the ranks that repeat a call."""
        return self._dtensor.from_local(own, self._mesh, self._seeds).full_tensor()


def layout_of(arguments: dict[str, Any]) -> Layout:
    """`arguments` are those of a public function whose `weight` or `logits` is a DTensor."""
    name, rows_name = ("logits", "logits") if "logits" in arguments else ("weight", "hidden")
    head, rows, group = arguments[name], arguments.get(rows_name), arguments.get("vocab_group")
    mesh, columns_dim = head.device_mesh, head.ndim - 1 if name == "logits" else 0
    check_group(group)
    if arguments.get("vocab_start") is not None:
        raise ValueError(f"vocab_start must be None where {name} is a DTensor, whose placements imply it")
    if is_dtensor(rows) and arguments.get("sequence_parallel"):
        raise ValueError(f"sequence_parallel must be False where {rows_name} is a DTensor, whose placements imply it")
    dims = [dim for dim in range(mesh.ndim) if _sharded_dim(head, dim) == columns_dim]
    if is_dtensor(rows):
        _check_mesh(rows_name, rows, mesh)
    else:
        check.rows(rows_name, rows, "H")
        if group is None or group.size() < math.prod([mesh.size(dim) for dim in dims]):
            raise ValueError(
                "weight is a DTensor and hidden is not, so it is unclear which ranks hold the same tokens: FSDP2's do "
                "not. For a split vocabulary, pass the one dimension that shards weight as vocab_group, or make "
                "hidden a DTensor. For FSDP2's shard, pass weight.full_tensor(), or call this in the head's own forward"
            )

    if group is None:
        dims = [dim for dim in dims if not _splits_tokens(rows, dim)]
    else:
        ranks = dist.get_process_group_ranks(group)
        dims = [dim for dim in dims if dist.get_process_group_ranks(mesh.get_group(dim)) == ranks]
        if not dims:
            raise ValueError(
                f"vocab_group must be a dimension of {mesh} that shards the vocabulary of {name}, whose placements "
                f"are {list(head.placements)}, got the ranks {ranks}"
            )
    reduces = check.flag("reduce_hidden_grad", arguments.get("reduce_hidden_grad", True))
    if not dims:
        return Layout(head, rows, None, reduces, {})
    split = _split(mesh, dims[-1], head.shape[columns_dim], arguments.get("vocab_size"))
    return Layout(head, rows, dims[-1], reduces, split)


def _split(mesh: Any, dim: int, columns: int, vocab_size: Any) -> dict[str, Any]:
    """A DTensor is cut as `torch.chunk` cuts, so its last slice may be shorter."""
    ranks, group = mesh.size(dim), mesh.get_group(dim)
    widest = (columns + ranks - 1) // ranks
    if columns == widest * ranks:
        return {"vocab_group": group}
    if columns <= widest * (ranks - 1):
        raise ValueError(f"each of {ranks} ranks needs a row of the head, but its {columns} leave the last rank none")
    vocab_size = vocab_size_within(vocab_size, columns)
    return {"vocab_group": group, "vocab_start": mesh.get_local_rank(dim) * widest, "vocab_size": vocab_size}
