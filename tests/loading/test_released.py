"""The snapshots and results that users stored with a release still open, and those snapshots still train.

The kernels of the first release are also the reference for our scores' bits.
"""

import base64
import copy
import dataclasses
import json
import math
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import loss_head
from harness import (
    ALL_OUTPUTS,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    head,
    logits,
    pair,
    randn,
    same_bits,
    tensor,
    token_ids,
)
from loss_head_adapters import LoadError, load, patch_transformers, patch_trl
from loss_head_adapters._cli import main
from processes import run

LOGPROBS, CE, JSD, LOGITS = "linear_logprobs", "linear_cross_entropy", "linear_jsd", "token_logprobs"
FROZEN = {"train": ("hidden",)}
TRANSFORM = {"softcap": 9.0, "logit_scale": 1.3, "temperature": 0.7}
REVISIONS = {"53c4088": "bundled-2d1163cde0b5", "5887b02": "bundled-73cd06386349"}
REVISION = REVISIONS["53c4088"]
# Each release wrote its results with `pickle.dumps`. A name starts with the class, and says if a snapshot made it.
PICKLES = {
    f"{name}, by {release}": base64.b64decode(text)
    for release in REVISIONS
    for name, text in json.loads(Path(__file__).with_name(f"pickles_{release}.json").read_text()).items()
}


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    """`loss-head snapshot` of each release wrote one of these folders."""
    folders = {release: tmp_path_factory.mktemp(release) for release in REVISIONS}
    for release, folder in folders.items():
        shutil.unpack_archive(Path(__file__).with_name(f"snapshot_{release}.tar.xz"), folder, filter="data")
    return folders


@pytest.fixture
def snapshot(snapshots):
    return snapshots["53c4088"]


def fields(result):
    for name, value in vars(result).items():
        if dataclasses.is_dataclass(value):
            yield from ((f"{name}.{inner}", score) for inner, score in fields(value))
        elif value is not None:
            yield name, value


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        (CE, {}, {}),
        (CE, {"spread": 30.0}, {"memory_budget": ONE_CHUNK, "skip_ignored": False}),
        (CE, {"dtype": FP16}, {"label_smoothing": 0.1, "z_loss": 0.01, "token_weights": lambda: randn(150)}),
        (CE, FROZEN, {"reduction": "none", **TRANSFORM}),
        (CE, {"dtype": FP32}, {"num_items_in_batch": 77}),
        (LOGPROBS, {"bias": True}, {"memory_budget": TWO_BLOCKS, "outputs": ALL_OUTPUTS, **TRANSFORM}),
        (LOGPROBS, {"train": ()}, {"memory_budget": ONE_TILE}),
        (LOGPROBS, FROZEN, {"ids": lambda: token_ids((150,), 4, 400), "support": lambda: token_ids((150,), 99, 400)}),
        (JSD, {}, {"teacher_softcap": 5.0, **TRANSFORM}),
        # Models with the same scale have their logits subtracted more exactly than that release did.
        (JSD, FROZEN, {"beta": 1.0, "reduction": "none", "teacher_logit_scale": 1.1}),
        (LOGITS, {}, {"outputs": ALL_OUTPUTS, "ids": lambda: token_ids((6,), 4, 300), **TRANSFORM}),
    ],
)
def test_scores_have_the_released_bits(snapshot, backend, name, shape, options):
    inputs = logits() if name == LOGITS else (pair if name == JSD else head)(ignored=0.2, **shape)
    inputs |= {key: value() if callable(value) else value for key, value in options.items()}
    released = load(snapshot=snapshot, warm_up=False).kernels
    expected, actual = (
        dict(fields(getattr(owner, name)(**inputs, backend=backend))) for owner in (released, loss_head)
    )
    assert {key: same_bits(actual[key], value) for key, value in expected.items()} == dict.fromkeys(expected, True)


@pytest.mark.parametrize(
    ("trainer", "function"), [("plain", CE), ("SFT", CE), ("DPO", LOGPROBS), ("Distillation", JSD)]
)
@pytest.mark.parametrize("release", REVISIONS)
@pytest.mark.usefixtures("default_backend")
def test_a_snapshot_trains_as_the_stock_head_does(snapshots, release, trainer, function, tmp_path):
    import tiny  # It skips the test where transformers is missing.

    if trainer != "plain":
        pytest.importorskip("trl")

    def built():
        teacher = tiny.model(seed=1) if trainer in ("DPO", "Distillation") else None
        return tiny.trainer(trainer, tiny.model(), tmp_path, teacher=teacher)

    expected, ours = tiny.train(built()), built()
    options = {"snapshot": snapshots[release], "strict": True, "warm_up": False}
    patch = patch_transformers(ours.model, **options) if trainer == "plain" else patch_trl(**options)
    with tiny.watching(patch) as calls:
        tiny.assert_same_training(tiny.train(ours), expected)
    assert (patch.loaded.source, patch.loaded.revision) == ("snapshot", REVISIONS[release])
    assert tiny.called(calls) == {function}


@pytest.mark.usefixtures("default_backend")
@pytest.mark.parametrize(
    "option",
    [
        {"top_k": 2},
        {"use_support": tensor([1] * 150)},
        {"low_rank": (randn(150, 2), randn(400, 2))},
        {"vocab_start": 0},
        {"reduce_hidden_grad": False},
        {"differentiate": ("entropy",)},
        {"grad_samples": 3000},
    ],
    ids=lambda option: next(iter(option)),
)
def test_the_snapshot_names_a_keyword_that_it_lacks(snapshot, option):
    with pytest.raises(LoadError, match=f"{REVISION} are too old for {next(iter(option))}"):
        load(snapshot=snapshot, warm_up=False).kernels.linear_logprobs(**head() | option)


@pytest.mark.usefixtures("default_backend")
@pytest.mark.parametrize("option", [{"temperature": tensor(0.5)}, {"labels": None}, {"memory_budget": "auto"}], ids=str)
def test_the_snapshot_names_an_argument_whose_value_it_does_not_know(snapshot, option):
    with pytest.raises(TypeError, match=f"{next(iter(option))} must be.*{REVISION} is old"):
        load(snapshot=snapshot, warm_up=False).kernels.linear_logprobs(**head() | option)


@pytest.mark.usefixtures("default_backend")
def test_the_snapshot_takes_the_defaults_of_later_keywords_but_warms_up_none_of_those(snapshot):
    loaded, inputs = load(snapshot=snapshot, warm_up=False), pair(ignored=0.3)
    later = {"low_rank": None, "vocab_start": None, "reduce_hidden_grad": True}
    assert same_bits(loaded.kernels.linear_jsd(**inputs | later).loss, loaded.kernels.linear_jsd(**inputs).loss)
    for name in ("top_k", "low_rank"):
        with pytest.raises(LoadError, match=f"too old for {name}"):
            loaded.warm_up(8, 40, **{name: 4})


@pytest.mark.usefixtures("default_backend")
@pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
def test_the_snapshot_serves_an_entropy_bonus(snapshot, tmp_path):
    import tiny

    pytest.importorskip("trl")
    with patch_trl(snapshot=snapshot, warm_up=False) as patch:
        tiny.trainer("GRPO", tiny.model(), tmp_path, max_steps=1, entropy_coef=0.1).train()
    patch.loaded.warm_up(8, 40, functions=[LOGPROBS], differentiate=["entropy"], frozen=True)
    assert (patch.stats.served, patch.stats.declined) == (1, {})


def small_head():
    """The pickled results were computed from these hidden states, weight and labels."""
    return torch.eye(2), torch.tensor([[1.0, 0], [0, 2], [0, 0]]), torch.tensor([0, 2])


def test_loaded_kernels_pickle_as_their_snapshot_and_say_if_it_is_gone(snapshot, tmp_path):
    load(snapshot=snapshot, warm_up=False)  # The other tests share this import, so it must not be from the copy.
    folder = shutil.copytree(snapshot, tmp_path / "copy")
    pickled = pickle.dumps(load(snapshot=folder, warm_up=False))
    assert pickle.loads(pickled).revision == REVISION
    shutil.rmtree(folder)
    with pytest.raises(LoadError, match=r"snapshot\.json is missing"):
        pickle.loads(pickled)


@pytest.mark.parametrize("stored", PICKLES)
def test_a_pickled_result(stored):
    name = stored.split()[0].rstrip(",")
    hidden, weight, labels = small_head()
    expected = {
        "TokenScores": loss_head.linear_logprobs(hidden, weight, labels, backend="torch"),
        "CrossEntropy": loss_head.linear_cross_entropy(hidden, weight, labels, backend="torch"),
        "Divergence": loss_head.linear_jsd(hidden, weight, hidden, weight * 2, backend="torch"),
    }[name]
    opened = pickle.loads(PICKLES[stored])
    assert type(opened).__name__ == name
    assert type(opened) is getattr(loss_head, name) or "snapshot" in stored  # That snapshot may be loaded here.
    # A result from before the metric `divergence` has None there.
    stored = {key: value for key, value in fields(expected) if key != "divergence"}
    torch.testing.assert_close(dict(fields(opened)), stored)


class Head(torch.nn.Module):
    """Returns a whole result of the snapshot's kernels."""

    def __init__(self, snapshot, weight):
        super().__init__()
        self.weight, self.kernels = torch.nn.Parameter(weight), load(snapshot=snapshot, warm_up=False).kernels

    def forward(self, hidden, labels):
        return self.kernels.linear_cross_entropy(hidden, self.weight, labels, backend="torch")


def averaged_gradient(group, snapshot):
    hidden, weight, labels = small_head()
    model = DistributedDataParallel(Head(snapshot, weight), process_group=group, static_graph=True)
    model(hidden[group.rank(), None], labels[group.rank(), None]).loss.backward()
    return model.module.weight.grad


@pytest.mark.parametrize("release", REVISIONS)
def test_ddp_averages_the_gradients_of_its_results(snapshots, release, ranks):
    hidden, weight, labels = small_head()
    torch.nn.functional.cross_entropy(hidden @ weight.requires_grad_().T, labels).backward()
    torch.testing.assert_close(ranks.run(2, averaged_gradient, snapshots[release]), [weight.grad] * 2)


def test_its_results_can_be_exported(snapshot):
    hidden, weight, labels = small_head()
    module = Head(snapshot, weight)
    exported, expected = torch.export.export(module, (hidden, labels)).module()(hidden, labels), module(hidden, labels)
    assert type(exported) is type(expected)
    torch.testing.assert_close(dict(fields(exported)), dict(fields(expected)))


@pytest.mark.parametrize("release", [*REVISIONS, "this one"])
def test_a_snapshots_results_open_in_another_process(snapshots, release, tmp_path):
    snapshot = snapshots.get(release, tmp_path / "snapshot")
    if release not in REVISIONS:
        assert main(["snapshot", str(snapshot)]) == 0
    functions, (hidden, weight, labels) = load(snapshot=snapshot, warm_up=False).kernels, small_head()
    results = [
        functions.linear_logprobs(hidden, weight, labels, backend="torch"),
        functions.linear_cross_entropy(hidden, weight, labels, backend="torch"),
        functions.linear_jsd(hidden, weight, hidden, weight * 2, backend="torch"),
    ]
    for copied in (pickle.loads(pickle.dumps(results)), copy.deepcopy(results), map(copy.copy, results)):
        assert list(map(type, copied)) == list(map(type, results))

    torch.save(results, tmp_path / "there")
    # A result of the first release names its build's module, so that snapshot has to be loaded first.
    first = f"report(snapshot={str(snapshot)!r})\n" if release == "53c4088" else ""
    run(f'{first}torch.save(torch.load("there", weights_only=False), "back")', tmp_path)
    for opened, result in zip(torch.load(tmp_path / "back", weights_only=False), results, strict=True):
        assert type(opened) is (type(result) if first else getattr(loss_head, type(result).__name__))
        torch.testing.assert_close(dict(fields(opened)), dict(fields(result)), rtol=0, atol=0)


def test_same_bits_tells_apart_what_equality_does_not():
    assert same_bits(tensor([1.0, math.inf]), tensor([1.0, math.inf]))
    assert not same_bits(tensor(0.0), tensor(-0.0))
    assert not same_bits(tensor(math.inf), tensor(torch.finfo(FP32).max))
    with pytest.raises(AssertionError, match="unexpected NaN"):
        same_bits(tensor(math.nan), tensor(math.nan))
