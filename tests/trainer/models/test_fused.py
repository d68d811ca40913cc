"""The compiled kernels against plain torch, in values and in the gradients of all their inputs."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import graphshard as gs
from graphshard.server.kernels.gather import sum_runs
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.features.buffers import Workspace
from graphshard.trainer.models import ops
from graphshard.trainer.models.fused import linear, outputs, products, threads
from graphshard.trainer.models.ops import Term
from graphshard.trainer.tasks.factory import make_task

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 0.02}  # as a share of the largest value
DTYPES = st.sampled_from(list(TOLERANCES))
RATES = st.sampled_from([0, 0.3])
SEEDS = st.integers(0, 999)


@pytest.fixture(scope="module", autouse=True)
def small_chunks_in_three_threads_and_reused_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 3)
        patch.setattr(ops, "LEAST_FUSED_ROWS", 1)
        patch.setattr(linear, "CHUNK_ROWS", 128)
        patch.setattr(threads, "LEAST_VALUES", 64)
        patch.setattr(outputs, "LEAST_REUSED_BYTES", 1)
        with outputs.outputs_in(Workspace()):
            yield


def leaf(*shape, dtype):
    return torch.randn(shape).to(dtype).requires_grad_()


def assert_near(found, expected, dtype):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=TOLERANCES[dtype] * max(scale, 1))


def assert_same_function(found, expected, leaves, dtype):
    """`expected` is computed in float64. The backward pass runs twice, as it may not change what it saved."""
    assert_near(found, expected, dtype)
    of_outputs = torch.randn(found.shape).to(found.dtype)
    wanted = torch.autograd.grad(expected, leaves, of_outputs.double())
    for _ in range(2):
        gradients = torch.autograd.grad(found, leaves, of_outputs.clone(), retain_graph=True)
        for gradient, reference in zip(gradients, wanted, strict=True):
            assert_near(gradient, reference, dtype)


def activated(plain, found, rate, seed, dtype):
    """`plain` after a ReLU and the mask of this seed. Where it is about 0, rounding decides, so `found` does."""
    torch.manual_seed(seed)
    is_positive = torch.where(plain.abs() < 5 * TOLERANCES[dtype], found > 0, plain > 0)
    return plain * is_positive * ops.dropout(torch.ones_like(plain), rate)


def segments(sizes, rows):
    return torch.randint(rows, (sum(sizes),)), torch.tensor([0, *np.cumsum(sizes)], dtype=torch.int64)


SIZES = st.lists(st.integers(0, 5) | st.just(300), min_size=1, max_size=30)  # with isolated nodes and hubs


@given(SIZES, st.integers(1, 70), st.booleans(), DTYPES, SEEDS)
def test_segment_sum(sizes, width, is_weighted, dtype, seed):
    torch.manual_seed(seed)
    rows = leaf(40, width, dtype=dtype)
    index, indptr = segments(sizes, 40)
    weights = torch.randn(len(index), dtype=torch.float64) if is_weighted else None
    expected = F.embedding_bag(index, rows.double(), indptr[:-1], mode="sum", per_sample_weights=weights)
    assert_same_function(ops.segment_sum(rows, index, indptr, weights), expected, [rows], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sum_has_the_bits_of_a_servers(dtype):
    rows = torch.randn(50, 37, dtype=dtype)
    weights = torch.rand(50, dtype=dtype)
    found = ops.segment_sum(rows, torch.arange(50), torch.tensor([0, 20, 50]), weights)
    assert np.array_equal(found, sum_runs(rows.numpy(), np.array([20, 30]), weights.numpy()))


@given(SIZES, st.integers(1, 70), DTYPES, SEEDS)
def test_mean_and_max(sizes, width, dtype, seed):
    torch.manual_seed(seed)
    rows = leaf(40, width, dtype=dtype)
    index, indptr = segments(sizes, 40)
    expected = torch.cat([F.embedding_bag(index, rows.double(), indptr[:-1], mode=mode) for mode in ("mean", "max")], 1)
    assert_same_function(ops.mean_and_max(rows, index, indptr), expected, [rows], dtype)


@given(st.integers(1, 300), st.integers(1, 70), st.booleans(), DTYPES, SEEDS)
def test_scale_columns(count, width, has_times, dtype, seed):
    torch.manual_seed(seed)
    rows = torch.randn(count, width + 3).to(dtype)[:, 2:-1]  # with gaps between the rows
    scale, shift = torch.randn(2, width).to(dtype)
    times = torch.randint(4, (count,)) if has_times else torch.ones(count)
    found = ops.scale_columns(rows, scale, shift, times if has_times else None)
    assert_near(found, rows.double() * scale.double() + times[:, None] * shift.double(), dtype)


@pytest.mark.parametrize("in_onednn", [False, True])
@given(st.sampled_from([1, 47, 384, 385, 900]), st.integers(1, 40), st.none() | RATES, DTYPES, SEEDS)
@example(900, 7, 0.5, torch.float32, 0)  # several chunks, with dropout
def test_linear(monkeypatch, in_onednn, count, width, rate, dtype, seed):
    monkeypatch.setattr(products, "prefers_onednn", lambda: in_onednn)
    torch.manual_seed(seed)
    stored = torch.float32 if dtype == torch.bfloat16 else dtype
    joined = leaf(count, 12, dtype=stored)  # its two halves are views with gaps between their rows
    first = leaf(width, 5, dtype=stored)
    second = leaf(width, 7, dtype=stored)
    bias = leaf(width, dtype=stored)
    counts = torch.randint(1, 9, (count,))
    torch.manual_seed(seed)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = ops.linear([Term(joined[:, :5], first), Term(joined[:, 5:], second, counts)], bias, rate)
    wide = joined.double()
    expected = wide[:, :5] @ first.double().T + wide[:, 5:] / counts[:, None] @ second.double().T + bias
    if rate is not None:
        expected = activated(expected, found, rate, seed, dtype)
    assert found.dtype == dtype
    assert_same_function(found, expected, [joined, first, second, bias], dtype)


@given(st.integers(1, 80), st.integers(4, 70), RATES, DTYPES, SEEDS)
def test_norm_relu_dropout(count, width, rate, dtype, seed):
    torch.manual_seed(seed)
    h = leaf(count, width, dtype=dtype)
    norm = torch.nn.LayerNorm(width, dtype=torch.promote_types(dtype, torch.float32))
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    torch.manual_seed(seed)
    found = ops.norm_relu_dropout(h, norm, rate)
    expected = F.layer_norm(h.double(), [width], norm.weight.double(), norm.bias.double())
    assert_same_function(found, activated(expected, found, rate, seed, dtype), [h, *norm.parameters()], dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_relu_dropout(dtype):
    h = leaf(50, 33, dtype=dtype)
    torch.manual_seed(1)
    found = ops.relu_dropout(h.clone(), 0.3)
    assert_same_function(found, activated(h.double(), found, 0.3, 1, dtype), [h], dtype)


def test_bfloat16_is_rounded_as_torch_does():
    h = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(256, 256)  # every value
    torch.manual_seed(0)
    found = ops.dropout(h, 1 / 3)
    torch.manual_seed(0)
    is_kept = ops.dropout(torch.ones(256, 256), 1 / 3) > 0
    torch.testing.assert_close(found[is_kept], (h.float() * 1.5).bfloat16()[is_kept], rtol=0, atol=0, equal_nan=True)


def test_memory_is_reused_only_when_its_last_view_is_freed():
    with outputs.outputs_in(Workspace()):
        rows = outputs.new_rows(100, 10, torch.bfloat16)
        address = rows.data_ptr()
        view = rows[:5]
        del rows
        other = outputs.new_rows(100, 10, torch.bfloat16)
        assert other.data_ptr() != address
        del view
        assert outputs.new_rows(1, 10, torch.bfloat16).data_ptr() != address
        assert outputs.new_rows(55, 10, torch.float32).data_ptr() == address


def test_the_mask_is_that_of_released_runs():
    torch.manual_seed(0)
    kept = ops.relu_dropout(torch.ones(3, 8), 0.5) > 0
    assert np.packbits(kept.numpy()).tolist() == [238, 78, 126]


@pytest.mark.parametrize(
    ("graph", "model"),
    [("plain", model) for model in ("sage", "gcn", "gat", "gin", "cheb", "residual", "appnp")]
    + [("typed", model) for model in ("sage", "rgcn", "residual")],
)
def test_a_models_step_is_that_of_plain_torch(request, monkeypatch, graph, model):
    with gs.connect(request.getfixturevalue(graph).parts(2), device="cpu") as job:
        own = job._components
        config = TrainConfig(model=model, hidden=8, fanout=[3, 3], batch_size=40, dropout=0.3)
        task = make_task(plan_run(config, own.manifest), own.features, own.scratch)
        batch = next(iter(task.loader()))
        inputs = {name: rows.detach().requires_grad_() for name, rows in task.inputs(batch).items()}
    network = copy.deepcopy(task.network)

    def step(in_bf16=False):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            losses = network(batch, inputs)
        leaves = [*inputs.values(), *network.parameters()]
        gradients = torch.autograd.grad(losses.sum(), leaves, allow_unused=True, materialize_grads=True)
        return losses, torch.cat([gradient.flatten() for gradient in gradients])

    fused = step()
    narrow = step(in_bf16=True)
    monkeypatch.setattr(ops, "LEAST_FUSED_ROWS", 10**9)
    for found, rounded, expected in zip(fused, narrow, step(), strict=True):
        assert_near(found, expected, torch.float32)
        assert (rounded - expected).norm() < 0.25 * expected.norm()


@pytest.mark.parametrize("shape", [(60_000,), (300, 200), (30, 20, 100)])
def test_the_public_dropout(shape):
    torch.manual_seed(0)
    layer = gs.Dropout(0.25)
    h = torch.randn(shape[::-1], dtype=torch.float64, requires_grad=True)
    before = h.detach().clone()
    transposed = h.permute(*reversed(range(len(shape))))
    out = layer(transposed)
    of_outputs = torch.ones_like(out)
    (gradient,) = torch.autograd.grad(out, transposed, of_outputs)
    assert (out == 0).double().mean() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(gradient, (out != 0).double() / 0.75)
    torch.testing.assert_close(out, transposed * gradient)
    assert torch.equal(h, before) and (of_outputs == 1).all()
    assert not torch.equal(layer(transposed).mul_(1), out)
    assert torch.equal(layer.eval()(h), h)


def test_the_public_dropout_takes_what_torchs_takes():
    assert gs.Dropout(1)(torch.ones(3)).tolist() == [0, 0, 0]
    assert gs.Dropout(0)(torch.ones(3)).tolist() == [1, 1, 1]
    assert gs.Dropout()(torch.ones(4, 0)).shape == (4, 0)
    assert gs.Dropout()(torch.tensor(1.0)).item() in (0, 2)
    assert gs.Dropout()(torch.ones(99, dtype=torch.float16)).unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match="between 0 and 1"):
        gs.Dropout(1.5)
