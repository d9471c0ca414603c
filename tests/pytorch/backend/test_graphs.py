"""What is fused, what is left to PyTorch, and what a caller can observe of either."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from fuzz import graphs
from helpers import run_script, slow
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tilewright.torch.backend import freezing, reports, schedule


def compiled(function, **options):
    """On the interpreter, which is quicker to start and checks every access."""
    return torch.compile(function, backend="tilewright", fullgraph=True, options={"target": "interpret", **options})


def agree(function, *inputs, **options):
    found = compiled(function, **options)(*inputs)
    torch.testing.assert_close(found, function(*inputs), rtol=1e-4, atol=1e-4, check_stride=True)
    return [(launch.kind, *launch.operators) for launch in reports[-1].launches]


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 16))])
def test_a_random_graph(seed):
    graphs.check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 19))
def test_a_random_graph_on_a_gpu(seed, gpu):
    graphs.check(seed, gpu)


def test_views_and_reductions_fuse_into_one_kernel_that_stores_both_results():
    def block(x, residual, weight):
        total = x.t().reshape(2, 3, 8) + residual
        return total, F.rms_norm(total, [8], weight).softmax(-1)

    ((kind, *_),) = agree(block, torch.randn(8, 6), torch.randn(3, 8), torch.randn(8))
    assert kind == "reduction"


def agree_backward(function, *inputs, dynamic=False):
    """Gives what the two passes leave to PyTorch."""
    run = torch.compile(function, backend="tilewright", dynamic=dynamic, options={"target": "interpret"})
    leaf = inputs[0].requires_grad_()
    weights = torch.randn_like(function(*inputs))
    found, expected = ((y := f(*inputs), *torch.autograd.grad(y, leaf, weights)) for f in (run, function))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return [fallback.operator for report in reports for fallback in report.fallbacks]


@pytest.mark.parametrize(
    ("options", "dynamic"),
    [
        (((3, 2), 2, (1, 0), True, False), False),
        slow(((3, 2), 2, (1, 0), True, False), True),
        slow((2,), False),
        slow((3, 1, 1), True),
        slow((2, 3, 1, True, True), False),
        slow((4, (3, 1), 2, True, True, 5), False),
    ],
)
def test_average_pooling_and_its_gradient(options, dynamic):
    x = torch.randn(2, 3, 8, 7)
    x[0, 0, 3, 3] = torch.inf
    assert agree_backward(lambda x: F.avg_pool2d(x, *options), x, dynamic=dynamic) == []
    assert [len(report.launches) for report in reports] == [1, 1]


@pytest.mark.parametrize(
    ("shape", "reduction", "ignored"),
    [
        ((6, 5), "mean", -100),
        slow((6, 5), "none", 2),
        slow((1, 5), "mean", 2),
        slow((2, 5, 3, 4), "sum", 0),
        slow((2, 5, 3), "none", 2),
    ],
)
def test_the_gradient_of_cross_entropy_is_one_kernel(shape, reduction, ignored):
    target, weight = torch.randint(5, (shape[0], *shape[2:])), torch.rand(5) if ignored >= 0 else None
    target.view(-1)[0] = ignored

    def loss(x, target):
        return F.cross_entropy(x, target, weight, reduction=reduction, ignore_index=ignored)

    (forward,) = agree_backward(loss, torch.randn(shape), target)
    assert forward.endswith("forward") and len(reports[-1].launches) == 1


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_the_gradient_of_slices_with_a_step(dynamic):
    def pairs(x):
        return torch.stack([x[:, 0:6:2] * x[:, 1::3], x[:, 5:8] - x[:, 4::2]], -1).flatten(1)

    assert agree_backward(pairs, torch.randn(3, 9), dynamic=dynamic) == []


def test_a_group_norm_keeps_images_channels_last_in_both_passes():
    layers = nn.Sequential(nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1))
    assert agree_backward(layers, torch.randn(2, 4, 5, 5)) == []
    # Each product that reads the input or the result's gradient copies it. Nothing between the layers is copied.
    assert [sum(launch.operators == ("copy",) for launch in report.launches) for report in reports] == [1, 3]


@pytest.mark.parametrize(
    ("strides", "offset", "is_a_reshape"), [((2, 1), None, True), slow((1, 3), None, False), slow((2, 1), 0, False)]
)
def test_as_strided_sees_the_memory_of_eager_mode(strides, offset, is_a_reshape):
    agree(lambda x: (x + 1)[1:].as_strided((3, 2), strides, offset) * 2, torch.randn(3, 3))
    assert bool(reports[-1].fallbacks) != is_a_reshape
    agree(lambda x: (x + 1).as_strided((3, 2), strides, offset) * 2, torch.randn(3, 2).t())


def test_as_strided_may_reach_past_its_argument():
    agree(lambda x: (x[:, :3] + 1)[0].as_strided((2, 3), (3, 1)) * 2, torch.randn(3, 4))


@pytest.fixture
def calls(monkeypatch):
    """Those of the generated kernels."""
    found, describe = [], schedule.describe
    monkeypatch.setattr(schedule, "describe", lambda fusion: found.append(describe(fusion)) or found[-1])
    return found


def test_a_cpu_reads_a_reshaped_tensor_by_strides(calls):
    agree(lambda x, y: x.transpose(1, 2).flatten(2) + y, torch.randn(2, 3, 4, 5), torch.randn(2, 4, 15))
    assert {view.shape for call in calls for view in call.views} == {(2, 3, 4, 5), (2, 4, 3, 5)}


def test_a_tile_of_short_records_takes_neighbours_in_the_result(calls):
    agree(lambda x: x.permute(2, 1, 0).contiguous(), torch.randn(2, 5, 7))
    assert calls[0].program.launch.tile[:2] == (5, 2)


def test_a_tensor_is_stored_so_that_its_reshape_is_a_view():
    def project(x, weight):
        return x.transpose(0, 1).contiguous().view(3, 8) @ weight

    assert agree(project, torch.randn(2, 3, 4), torch.randn(8, 5)) == [("pointwise", "clone"), ("matmul", "mm")]


@pytest.mark.parametrize("mode", ["reflect", slow("replicate")])
@torch.no_grad()
def test_images_stay_channels_last_through_pytorchs_padding(mode):
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode))
    launches = agree(layers, torch.randn(2, 3, 5, 5), freeze=True)
    assert [kind for kind, *_ in launches[-2:]] == ["matmul", "conv2d"]


@torch.no_grad()
def test_a_convolution_takes_its_neighbours_and_images_stay_channels_last():
    first, norm, second = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4).eval(), nn.Conv2d(4, 4, 3, padding=1)
    norm.running_mean.normal_(), norm.running_var.uniform_(1, 2), norm.weight.normal_()

    def block(x):
        hidden = norm(first(x)).relu()
        return (second(hidden) + hidden).mean((2, 3))

    assert agree(block, torch.randn(2, 3, 5, 5), freeze=True) == [
        ("pointwise", "copy"),
        ("conv2d", "convolution", "mul", "add", "relu"),
        ("conv2d", "convolution", "add"),
        ("reduction", "mean"),
    ]


@torch.no_grad()
def test_like_layers_share_a_kernel_however_many_they_are():
    layers = nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(4, 4), nn.Tanh())))
    assert agree(layers, torch.randn(3, 4)) == [("matmul", "addmm", "tanh")] * 60
    assert reports[-1].programs == 1 and "60 × matmul: addmm, tanh" in str(reports[-1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True}])
@torch.no_grad()
def test_pytorchs_fused_layers_for_inference_are_taken_apart(options):
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options).eval(), torch.randn(2, 5, 16)
    for weight in layer.parameters():
        weight.normal_(std=0.4)
    agree(lambda x: layer.self_attn(y := layer(x), y, y, need_weights=False), x)
    assert not reports[-1].fallbacks
    is_hidden = torch.ones(2, 5, dtype=torch.bool).triu(3)
    agree(lambda x: (layer(x, src_key_padding_mask=is_hidden), layer.self_attn(x, x, x)), x)


@pytest.mark.slow
def test_long_chains_and_stencils_are_cut_into_kernels():
    def smooth(x):
        for _ in range(20):
            x = (x[1:] + x[:-1]) / 2
        for _ in range(300):
            x = x * 0.99 + 0.01
        return x

    assert 1 < len(agree(smooth, torch.randn(40))) < 40


@pytest.mark.parametrize("shape", [slow((3, 1 << 20)), slow((1 << 18, 5))])
def test_a_long_sum_keeps_its_accuracy(shape):
    x, dim = torch.rand(shape) + 100, shape.index(max(shape))
    found = torch.compile(lambda x: (x.sum(dim), x.var(dim), x.sum()), backend="tilewright")(x)
    exact = x.double().sum(dim), x.double().var(dim), x.double().sum()
    torch.testing.assert_close(found, exact, rtol=2e-6, atol=0, check_dtype=False)


def several_passes(x, dim):
    """More reductions than one pass takes, others that need them, and results of each size between and after."""
    moments = sum((x**power).mean(dim, keepdim=True) for power in range(1, 5))
    shifted = (x - x.amax(dim, keepdim=True)).exp() + moments
    positive, total = (x > 0).sum(dim, keepdim=True), shifted.mean(dim, keepdim=True)
    return positive, shifted, total, shifted / total * positive - x.amin(dim, keepdim=True)


@pytest.mark.parametrize(("shape", "dim"), [((2100, 20), 0), slow((1, 41000), 1), slow((3, 50), 1)])
def test_a_kernel_makes_several_passes_over_rows_that_blocks_may_share(target, shape, dim):
    ((kind, *_),) = agree(several_passes, torch.randn(shape), dim, target=target)
    assert kind == "reduction"


@pytest.mark.slow
def test_shared_rows_whose_length_changes():
    run = torch.compile(several_passes, backend="tilewright", dynamic=True)
    for length in (3000, 2, 65, 7001):
        x = torch.randn(length, 20)
        torch.testing.assert_close(run(x, 0), several_passes(x, 0), rtol=1e-4, atol=1e-4)
    assert len(reports) == 1


def test_mutation_and_aliasing_are_eager_modes():
    def update(x, y):
        x[1:] += y
        doubled = x * 2
        return x[0], doubled, doubled.t(), x.clone(), doubled.as_strided((2,), (5,), 1), x * 2, (x * 2)[0]

    ours, theirs = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
    found, expected = compiled(update)(ours, torch.ones(4)), update(theirs, torch.ones(4))
    for results in (found, expected):
        results[0].add_(100), results[2].neg_()
    torch.testing.assert_close((ours, *found), (theirs, *expected), check_stride=True)


def test_arguments_that_share_memory_see_each_others_changes():
    def update(x, y):
        x.mul_(2)
        return y + 1

    x = torch.arange(6.0)
    assert compiled(update)(x, x[4:]).tolist() == [9, 11]


@pytest.mark.parametrize("starts", [(0, 4, 4), (0, 1, 0), (0, 4, 8)], ids=str)
def test_arguments_may_come_to_overlap_differently(starts):
    def update(cache, before, after, at):
        old = before * 2
        cache.index_copy_(0, at, torch.full((1,), 9.0))
        return old + cache + after

    def results(run, starts, size):
        memory = torch.arange(float(size))
        return run(*(memory[start : start + 4] for start in starts), torch.tensor([2])), memory

    ours = compiled(update)
    for now, size in itertools.product([starts, (0, 0, 4), (0, 4, 1), (8, 4, 4), (4, 0, 8)], [12, 16]):
        torch.testing.assert_close(results(ours, now, size), results(update, now, size))
    assert len(reports) == 1


@pytest.mark.parametrize("is_training", [False, True])
def test_a_change_through_data_reaches_an_argument_that_comes_to_overlap(is_training):
    def update(x, y, weight):
        x.data.add_(1)
        return y * weight

    ours, x, weight = compiled(update), torch.zeros(4), torch.ones(4, requires_grad=is_training)
    assert ours(x, torch.zeros(4), weight).tolist() == [0] * 4
    assert ours(x, x[:], weight).tolist() == [2] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_a_lone_number_is_rounded_where_eager_mode_rounds_it(dtype):
    def mixed(x, lone):
        with_numbers = x - 0.3, 0.3 - x, x * 0.3, x / 0.3, torch.add(x, x.flip(0), alpha=0.3)
        return *with_numbers, x + lone, x * lone, lone * x, x / lone, lone / x

    inputs = torch.linspace(0.3, 3, 64).to(dtype), torch.tensor(0.3)
    torch.testing.assert_close(compiled(mixed)(*inputs), mixed(*inputs), rtol=0, atol=0)


def test_a_constant_tensor_of_halves_is_no_square_root():
    agree(lambda x: x ** torch.full_like(x, 0.5), torch.tensor([-torch.inf, 4]))


@torch.no_grad()
def test_no_part_of_a_frozen_value_is_given_away():
    layer = nn.Linear(1, 4)
    parts = compiled(lambda: (layer.bias * 2).unsafe_split(2), freeze=True)
    parts()[0].add_(5)
    torch.testing.assert_close(torch.cat(parts()), layer.bias * 2)


def test_a_cache_is_updated_where_it_lies_unless_its_old_value_is_read():
    def step(keys, values, at, new):
        old = values * 1
        keys.index_copy_(0, at, new), values.index_copy_(0, at, new)
        return keys.sum(0) + old

    ours, theirs = ([torch.ones(4, 3), torch.ones(4, 3), torch.tensor([2]), torch.zeros(1, 3)] for _ in range(2))
    torch.testing.assert_close([compiled(step)(*ours), *ours], [step(*theirs), *theirs])
    assert [fallback.operator for fallback in reports[0].fallbacks] == ["index_copy_", "index_copy"]


def test_what_no_kernel_does_runs_in_pytorch_and_is_reported():
    def mixed(x, index):
        picked = x[x > 0] * 2
        branch = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,))
        return picked, branch, torch.fft.rfft(x).abs() + 1, x[:0].exp(), x[index] - 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agree(mixed, torch.randn(8), torch.tensor([1, -1]))
        with pytest.raises(IndexError):
            compiled(mixed)(torch.randn(8), torch.tensor([1, 8]))
    for line in ("mul in PyTorch: a size depends on the data", "exp in PyTorch: it has an empty tensor", "complex64"):
        assert line in str(reports[0])


@pytest.mark.parametrize("gradient", [torch._efficientzerotensor(3, 2), torch._neg_view(torch.ones(3, 2))], ids="0-")
def test_a_gradient_need_not_be_in_memory(gradient):
    layer, x = nn.Linear(4, 2), torch.randn(3, 4)
    found, expected = (torch.autograd.grad(run(x), layer.weight, gradient) for run in (compiled(layer), layer))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_training_through_a_hessian():
    model, x = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(3, 2, requires_grad=True)

    def loss(x):
        return torch.func.vmap(torch.func.hessian(model))(x).square().sum()

    torch.testing.assert_close(*(torch.autograd.grad(run(x), model[0].weight) for run in (compiled(loss), loss)))


def test_saved_tensors_may_come_back_in_another_layout():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Conv2d(3, 2, 1)), torch.randn(2, 2, 3, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        found, expected = (torch.autograd.grad(run(x).sum(), model[0].weight) for run in (compiled(model), model))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_no_size_is_read_from_the_strides_of_a_saved_tensor():
    x = torch.randn(3, 4, 5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.mT.contiguous().mT, lambda saved: saved):
        torch.compile(lambda x: x.sin().mean((1, 2)), backend="tilewright", dynamic=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos() / 20)


@torch.no_grad()
def test_without_freezing_any_change_of_a_weight_is_seen():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    agree(model, x)
    model.weight.data.numpy()[:] += 1
    agree(model, x)
    assert len(reports) == 1


@torch.no_grad()
def test_frozen_weights_belong_to_their_model_are_packed_once_and_go_with_it():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)
    for model in (first, second, first):
        agree(model, x, freeze=True)
    first.load_state_dict(second.state_dict())
    agree(first, x, freeze=True)
    assert len(reports) == 1
    gc.collect()
    held = len(freezing._shared)
    agree(first, x[:1], freeze=True)
    assert len(reports) == 2 and len(freezing._shared) == held
    weight = weakref.ref(second.weight)
    del second
    gc.collect()
    assert weight() is None and len(freezing._shared) == held - 1


@torch.no_grad()
def test_a_result_that_depends_on_frozen_weights_alone_is_the_callers():
    model = nn.Linear(4, 4)

    def derived():
        return (model.weight * 2)[0], model.weight.t().reshape(-1)

    for result in compiled(derived, freeze=True)():
        result.zero_()
    agree(derived, freeze=True)


@torch.no_grad()
def test_new_data_is_seen_even_at_the_address_of_the_old():
    """`model.half().float()` may put it there."""
    layer, x, memory = nn.Linear(4, 2), torch.randn(3, 4), torch.empty(2, 4)
    for _ in range(2):
        layer.weight.data = torch.from_numpy(memory.normal_().numpy())
        agree(layer, x, freeze=True)


def test_training_between_frozen_calls_is_seen():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)), torch.randn(3, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.5, fused=True)
    for change in (lambda: None, lambda: model.train()(x).pow(3).sum().backward(), optimizer.step):
        change()
        with torch.no_grad():
            agree(model.eval(), x, freeze=True)


@torch.no_grad()
def test_a_frozen_value_may_have_other_strides_than_predicted():
    weight = nn.Parameter(torch.randn(4, 5))
    agree(lambda x: x @ F.logsigmoid(weight.t()), torch.randn(3, 5), freeze=True)


@pytest.mark.parametrize("is_training", [False, True])
def test_nodes_that_only_look_equal_stay_apart(is_training):
    def pairs(x):
        noise = F.gumbel_softmax(x) - F.gumbel_softmax(x)
        return noise, 1 / (x * 0.0) - 1 / (x * -0.0), x.sort(0)[0], x.sort(0)[0]

    noise, infinite, first, second = compiled(pairs)(torch.rand(9, requires_grad=is_training) + 1)
    assert noise.any() and infinite.isinf().all() and first.data_ptr() != second.data_ptr()


def test_a_value_that_is_used_twice_at_every_step_takes_no_time_to_schedule():
    def iterate(x):
        for _ in range(30):
            x = x + x.sin() / 8
        return x

    assert len(agree(iterate, torch.randn(5))) == 2


def test_a_costly_value_that_is_the_same_along_its_row():
    agree(lambda x: (y := x.exp()).expand(4, 5).sum(1, keepdim=True) + y, torch.randn(4, 1))


def test_a_size_that_passes_through_a_float():
    def resize(x):
        return F.interpolate(x, scale_factor=1.5)[..., : int(x.shape[-1] * 0.6)] + 1

    for length in (7, 10, 13):
        agree(resize, torch.randn(2, 3, length))


@pytest.mark.parametrize(
    "given", [{"options": {"frozen": True}}, {"options": {"freeze": "no"}}, {"mode": "max-autotune"}]
)
def test_an_unknown_option_is_refused(given):
    with pytest.raises(Exception, match='Its options are "freeze"'):
        torch.compile(torch.sin, backend="tilewright", **given)(torch.ones(3))


def attention_by_hand(q, k, v, modify, is_shown):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    indices = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    scores = modify(q @ k.mT / q.shape[-1] ** 0.5, *indices)
    return scores.masked_fill(~is_shown(*indices), -torch.inf).softmax(-1) @ v


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("kind", ["functions", "blocks", "plain"])
def test_flex_attention_and_its_gradients(kind, is_dynamic):
    slopes, documents = torch.rand(2, 4), torch.arange(40) // 9
    inputs = [torch.randn(2, heads, 40, 16, requires_grad=True) for heads in (4, 2, 2)]

    def modify(score, batch, head, query, key):
        return 5 * torch.tanh(score / 5) + slopes[batch, head] * (key - query) + slopes[0][-1 - head] * score

    def is_shown(batch, head, query, key):
        if kind == "functions":
            return (documents[query] == documents[key]) & (query >= key)
        return query // 16 == key // 16 if kind == "blocks" else query >= 0

    mask = None
    if kind == "functions":
        mask = create_block_mask(is_shown, None, None, 40, 40, "cpu", BLOCK_SIZE=16)
    elif kind == "blocks":
        numbers = torch.arange(3, dtype=torch.int32)[None, None, :, None].repeat(1, 1, 1, 3)
        mask = BlockMask.from_kv_blocks(
            torch.ones(1, 1, 3, dtype=torch.int32), numbers, BLOCK_SIZE=16, seq_lengths=(40, 40)
        )
    run = torch.compile(flex_attention, backend="tilewright", fullgraph=True, dynamic=is_dynamic)
    results = run(*inputs, modify, mask, enable_gqa=True), attention_by_hand(*inputs, modify, is_shown)
    gradient = torch.randn_like(results[0])
    found, expected = ((result, *torch.autograd.grad(result, inputs, gradient)) for result in results)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [launch.kind for report in reports for launch in report.launches if "attention" in launch.kind] == [
        "attention",
        "attention_backward",
    ]


@pytest.mark.slow
def test_the_name_needs_no_import_and_a_second_process_compiles_nothing(tmp_path, cache_folder, monkeypatch):
    source = """
        import torch

        model, x = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.LayerNorm(8)), torch.randn(2, 20, 16)
        torch.testing.assert_close(torch.compile(model, backend="tilewright")(x), model(x))
    """
    run_script(tmp_path, source)
    assert any(cache_folder.iterdir())
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    run_script(tmp_path, source)
