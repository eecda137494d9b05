"""dX and dW by our own kernel and by torch's GEMM, whichever the sizes would choose."""

import pytest
import torch

from harness import BF16, DEVICE, FP16, FP32, randn, relative_error

products = pytest.importorskip("loss_head._triton.products")
ON_GPU = DEVICE.type != "cpu"
TOKENS, WIDTH, VOCAB = (2309, 1288, 5001) if ON_GPU else (131, 272, 203)
ERROR = {BF16: 2.5e-3, FP16: 4e-4, FP32: 2e-5}


@pytest.fixture(params=["hopper", "other", "amd"])
def family(request, triton_tiles, monkeypatch):
    """As where `torch.mm` has no `out_dtype`."""
    real = triton_tiles.processor(DEVICE)
    if request.param == "hopper" and real.family != "hopper":
        pytest.skip("needs descriptors")
    monkeypatch.setattr(triton_tiles, "processor", lambda device: real._replace(family=request.param))
    monkeypatch.setattr("loss_head._common.matmul.has_out_dtype", lambda *_: False)
    monkeypatch.setattr("loss_head._triton.gemm._DEPTH_PER_LAUNCH", 1)
    monkeypatch.delattr("loss_head._common.matmul.multiply")


def gradient(dtype, live=TOKENS):
    """Its padding, and its rows from `live` on, hold NaN."""
    padded = torch.full((TOKENS, -(-VOCAB // 64) * 64), torch.nan, dtype=dtype, device=DEVICE)
    padded[:live, :VOCAB] = randn(live, VOCAB)
    return padded[:, :VOCAB]


def counted(live):
    return torch.tensor([live], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "live"), [(BF16, BF16, TOKENS), (BF16, FP32, 128), (FP16, FP16, 128)], ids=str
)
def test_dx_is_scaled_and_placed(family, dtype, out_dtype, live):
    a, weight, factor = gradient(dtype, live), randn(VOCAB, WIDTH).to(dtype), randn(TOKENS)
    factor[live:], factor[5], a[5] = 0, 0, torch.nan
    out = torch.full((TOKENS + 9, WIDTH), 7, dtype=out_dtype, device=DEVICE)
    places, expected = torch.randperm(len(out), device=DEVICE).int(), out.double()
    products.multiply(out, a, weight, factor=factor, scatter=places[:TOKENS], count=counted(live))
    expected[places[:TOKENS]] = factor[:, None] * (a.double().nan_to_num() @ weight.double())
    assert relative_error(out, expected) < ERROR[out_dtype]


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "add", "live"),
    [(BF16, BF16, False, 128), (BF16, FP32, True, TOKENS), (FP16, FP32, True, 128)],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_dw_sums_the_live_rows(family, dtype, out_dtype, add, live, transposed):
    a, scaled = gradient(dtype, live), randn(TOKENS, WIDTH).to(dtype)
    scaled[live:] = torch.nan
    whole = (randn(WIDTH, VOCAB + 1).T if transposed else randn(VOCAB + 1, WIDTH)).to(out_dtype)
    factor, expected = torch.tensor(0.25, device=DEVICE) if dtype == FP16 else None, whole.double()
    products.multiply(whole[:-1], a.T, scaled, add=add, factor=factor, count=counted(live))
    product = a[:live].double().T @ scaled[:live].double()
    expected[:-1] = expected[:-1] * add + product * (1 if factor is None else factor)
    assert relative_error(whole, expected) < ERROR[out_dtype]


@pytest.mark.parametrize(
    ("rows", "cols", "depth", "add", "ours"),
    [
        pytest.param(8192, 4096, 151936, False, True, id="dX"),
        pytest.param(151936, 4096, 8192, False, True, id="dW"),
        pytest.param(32064, 4096, 16384, True, True, id="dW into main_grad"),
        pytest.param(2048, 1024, 151936, False, False, id="half a wave"),
        pytest.param(49152, 576, 8192, False, False, id="a quarter of the last tile"),
        pytest.param(151936, 1024, 2048, True, False, id="a chunk's dW"),
        pytest.param(151936, 4096, 256, False, False, id="few tokens"),
        pytest.param(48, 64, 1040, False, True, id="the check in load"),
    ],
)
def test_which_is_chosen_on_an_h100(triton_tiles, monkeypatch, rows, cols, depth, add, ours):
    monkeypatch.setattr(triton_tiles, "processor", lambda device: triton_tiles.Processor("hopper", 132))
    assert products._is_faster(rows, cols, depth, add, DEVICE) == ours


@pytest.mark.parametrize(
    ("shares_device", "carveout", "programs"),
    [(False, None, 5), (True, None, 8), (False, 2, 3), (True, 2, 3), (True, 9, 1)],
)
def test_dw_beside_another_kernel(triton_tiles, monkeypatch, shares_device, carveout, programs):
    """The product has 8 tiles, for a GPU of 5 multiprocessors."""
    from loss_head._triton import products

    launched, real = [], products.launch
    monkeypatch.setattr(triton_tiles, "processor", lambda _: triton_tiles.Processor("hopper", 5))
    monkeypatch.setattr(products, "_LEAST_DEPTH_TO_SHARE", 64)
    monkeypatch.setattr(products, "launch", lambda *args, **options: (launched.append(args[1]), real(*args, **options)))
    dz, states, out = randn(70, 1024).bfloat16(), randn(70, 64).bfloat16(), randn(1024, 64)
    torch._C._set_sm_carveout_experimental(carveout)
    try:
        products.multiply(out, dz.T, states, shares_device=shares_device)
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert launched[-1] == programs
    torch.testing.assert_close(out.double(), dz.double().T @ states.double(), rtol=1e-5, atol=1e-4)
