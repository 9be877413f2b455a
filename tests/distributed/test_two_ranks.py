"""Two processes with gloo, against eager in the same processes. A test's cases share one pair, and one cache."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from ranks import on_two_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from torch_tvm_backend.compiler import observe
from torch_tvm_backend.frontend import backend
from torch_tvm_backend.ir.steps import Collective

WIDTH = 32
VARYING = (4, 6, 10, 70, 4)


def settings(dynamic=False, **options):
    return {"backend": "tvm", "dynamic": dynamic, "options": {"strict": True, "tune": "off", **options}}


def assert_same(got, want, tolerance=1e-4):
    got, want = tree_map_only(DTensor, DTensor.full_tensor, (got, want))
    torch.testing.assert_close(*tree_map_only(torch.Tensor, torch.clone, (got, want)), atol=tolerance, rtol=tolerance)


def batch(length, seed):
    return torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(2 * seed + dist.get_rank()))


def counted(function, *args):
    """The results, and how many collectives the default group was given."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    return function(*args), count() - before


class Squashed(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tanh(), self.bias)  # work for `freeze`, whichever kernel runs the product


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), Squashed(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleList([Block(), Block()]), checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x * 2


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model, **how):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **how)
    return model


def tensor_parallel(model):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def sequence_parallel(model):
    plan = {
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def pair(parallel, part, checkpoints=False, **options):
    """A compiled model and an eager one. `part` is what is compiled."""
    model = Model(checkpoints)
    ours, eager = parallel(copy.deepcopy(model)), parallel(model)
    for name, module in list(ours.named_modules()):
        if name.endswith({"blocks": ("blocks.0", "blocks.1"), "first": ("blocks.0",), "whole": ()}[part]):
            module.compile(**settings(**options))
    return torch.compile(ours, **settings(**options)) if part == "whole" else ours, eager


def assert_ran(seen, parallel):
    assert any(choice.winner for each in seen for choice in each.choices)
    communicates = any(isinstance(step, Collective) for each in seen for step in each.graph.steps)
    assert communicates == (parallel in (tensor_parallel, sequence_parallel))


def trains(parallel, part, lengths=(4, 4, 4), tolerance=1e-4, **options):
    models = pair(parallel, part, **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False) for model in models]

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss, [each.grad for each in model.parameters()], list(model.parameters())

    with observe() as seen:
        for seed, length in enumerate(lengths):
            got, want = (step(*each, batch(length, seed)) for each in zip(models, optimizers, strict=True))
            assert_same(got, want, tolerance)
    assert len(seen) >= 2
    assert_ran(seen, parallel)


def infers(parallel, part, lengths=(4, 4), **options):
    ours, eager = pair(parallel, part, **options)
    with observe() as seen, torch.no_grad():
        for seed, length in enumerate(lengths):
            assert_same(ours(x := batch(length, seed)), eager(x))
    assert_ran(seen, parallel)


def one_element_of(parameter):
    """In each rank's part, and none of the 16 that `freeze` samples."""
    local = torch.zeros_like(parameter.to_local() if isinstance(parameter, DTensor) else parameter)
    local.view(-1)[1] = 1
    if isinstance(parameter, DTensor):
        return DTensor.from_local(local, parameter.device_mesh, parameter.placements)
    return local


def added(model, weight):
    weight.add_(one_element_of(weight))


def loaded(model, weight):
    name = next(name for name, each in model.named_parameters() if each is weight)
    model.load_state_dict({name: weight + one_element_of(weight)}, strict=False)


def stepped(model, weight, **how):
    weight.grad = one_element_of(weight)
    torch.optim.Adam([weight], lr=0.5, **how).step()


def follows_frozen_weights(parallel, part):
    with observe() as seen:
        assert_sees_changes(*pair(parallel, part, freeze=True))
    assert_ran(seen, parallel)
    assert any(each.program.prepare for each in seen) == (parallel is not fsdp)


def follows_weights_that_are_sharded_later():
    models = Model(), Model()
    models[1].load_state_dict(models[0].state_dict())
    models[0].blocks[0].up.compile(**settings(freeze=True))
    with observe() as seen, torch.no_grad():
        assert_same(*(model(batch(4, 0)) for model in models))
        assert_sees_changes(*map(fsdp, models))
    assert [bool(each.program.prepare) for each in seen] == [True]


def assert_sees_changes(ours, eager):
    """The allocator may give FSDP2's unsharded weights their old addresses. Here it always does."""
    x, earlier = batch(4, 0), None
    free = "torch.distributed.fsdp._fully_shard._fsdp_param.free_storage"
    with torch.no_grad(), mock.patch(free, lambda tensor: None):
        for change in (lambda *_: None, added, loaded, partial(stepped, fused=True), partial(stepped, foreach=True)):
            for model in (ours, eager):
                change(model, next(each for name, each in model.named_parameters() if name.endswith("up.weight")))
            want = eager(x)
            assert earlier is None or not torch.allclose(want, earlier, atol=1e-2)
            for _ in range(2):
                assert_same(ours(x), earlier := want)


def written_out(x, total):
    """Every collective has a kernel's result as its operand, and a kernel as its reader."""
    world = dist.group.WORLD
    x = x.flatten(0, 1)
    summed = funcol.all_reduce(x.sin(), "sum", world)
    gathered = funcol.all_gather_tensor(x.softmax(1), 0, world)
    columns = funcol.all_gather_tensor(x.cos(), 1, world)
    scattered = funcol.reduce_scatter_tensor(gathered * (1 + dist.get_rank()), "sum", 0, world)
    exchanged = funcol.all_to_all_single(summed + x, None, None, world)
    largest = x.exp()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.all_reduce(total)
    return scattered + exchanged + largest + total, columns.sum(1), funcol.broadcast(x.t() + 1, 1, world) * 2


def runs_collectives(lengths=(4, 4, 4), **options):
    """The ranks tune differently, and one of them compiles a new range in the background."""
    differences = {"tune": "quick"} if dist.get_rank() else {"background": False}
    ours = torch.compile(written_out, fullgraph=True, **settings(**options, **differences))
    with observe() as seen, torch.no_grad():
        for seed, length in enumerate(lengths):
            x, totals = batch(length, seed), [torch.full((WIDTH,), 1.0 + dist.get_rank()) for _ in range(2)]
            (got, count), (want, wanted) = counted(ours, x, totals[0]), counted(written_out, x, totals[1])
            assert count == wanted == 8
            assert_same((got, totals[0]), (want, totals[1]))
    assert seen and all(sum(isinstance(step, Collective) for step in each.graph.steps) == 16 for each in seen)


def routes_by_data():
    """As between experts: the ranks tell each other how many rows they send."""

    def route(x, sent):
        received = funcol.all_to_all_single(sent, None, None, dist.group.WORLD)
        rows = funcol.all_to_all_single(x.sin(), received.tolist(), sent.tolist(), dist.group.WORLD)
        return (rows * 2).sum(0) + x

    ours = torch.compile(route, fullgraph=True, **settings())
    with observe() as seen, torch.no_grad():
        for first in (3, 0, 8):
            x, sent = batch(4, first).flatten(0, 1), torch.tensor([first, 8 - first])
            assert_same(ours(x, sent), route(x, sent))
    assert seen


def takes_a_result_in_flight():
    ours = torch.compile(finish := lambda y: y.view(-1).sin() + 1, **settings())
    with observe() as seen:
        for seed in range(3):
            x = batch(512, seed)
            assert_same(*(each(funcol.all_reduce(x, "sum", dist.group.WORLD)) for each in (ours, finish)))
    assert seen


def splits_a_language_model():
    """Its heads and its vocabulary are sharded."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes))
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan |= {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate())}
    plan |= {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)

    def loss(ids):
        return F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())

    def gradients(function, ids):
        return torch.autograd.grad(value := function(ids), list(model.parameters())), value

    ours = torch.compile(loss, fullgraph=True, **settings(freeze=True))
    with observe() as seen:
        for ids in torch.randint(50, (2, 2, 6)):
            (got, count), (want, wanted) = counted(gradients, ours, ids), counted(gradients, loss, ids)
            assert count == wanted
            assert_same(got, want)
            with torch.no_grad():
                assert_same(ours(ids), want[1])
    assert len(seen) == 3
    assert_ran(seen, tensor_parallel)


def starts(is_second):
    """Each rank has graphs of its own, with the same code, and finds them in the cache that both use."""
    mesh = init_device_mesh("cpu", (2,))

    def own_half(x):
        return DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(1)]).to_local() + 1

    def total():
        return torch.ones(WIDTH)

    x = batch(4, 0)
    with torch.no_grad(), mock.patch.object(backend, "trace", wraps=backend.trace) as trace:
        assert_same(torch.compile(written_out, **settings())(x, total()), written_out(x, total()))
        ours, eager = pair(fsdp, "blocks")
        assert_same(ours(x), eager(x))
        assert (trace.call_count == 0) == is_second, trace.call_count
        assert_same(torch.compile(own_half, **settings())(x), own_half(x))
        ours, eager = pair(sequence_parallel, "whole")
        assert_same(ours(x), eager(x))


def test_fsdp_and_tensor_parallelism():
    on_two_ranks(
        partial(trains, fsdp, "blocks"),
        partial(trains, tensor_parallel, "blocks"),
        partial(follows_frozen_weights, fsdp, "blocks"),
        partial(follows_frozen_weights, tensor_parallel, "blocks"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [ddp, fsdp, tensor_parallel, sequence_parallel])
def test_each_way_to_compile(parallel):
    varying = {"dynamic": None, "lengths": VARYING}
    resized = (infers,) if parallel is tensor_parallel else (infers, trains)  # AOTAutograd recurses without end there
    checkpointed = ("blocks",) if parallel is fsdp else ("blocks", "whole")  # Dynamo skips a checkpoint of FSDP's hooks
    on_two_ranks(
        *(partial(run, parallel, part) for run in (infers, trains) for part in ("blocks", "first", "whole")),
        *(partial(run, parallel, part, **varying) for run in resized for part in ("blocks", "whole")),
        *(partial(follows_frozen_weights, parallel, part) for part in ("blocks", "whole")),
        *(partial(trains, parallel, part, checkpoints=True) for part in checkpointed),
        partial(trains, parallel, "whole", tune="quick"),
        partial(trains, parallel, "whole", verify=True),
    )


@pytest.mark.slow
def test_fsdp_settings():
    narrow = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    on_two_ranks(
        partial(trains, partial(fsdp, reshard_after_forward=False), "blocks"),
        partial(trains, partial(fsdp, mp_policy=narrow), "blocks", tolerance=0.05),
        follows_weights_that_are_sharded_later,
    )


@pytest.mark.slow
def test_collectives_in_a_model():
    on_two_ranks(
        runs_collectives,
        partial(runs_collectives, VARYING, dynamic=True),
        partial(runs_collectives, (2048, 2048)),
        partial(runs_collectives, freeze=True),
        partial(runs_collectives, verify=True),
        routes_by_data,
        takes_a_result_in_flight,
    )


@pytest.mark.slow
def test_a_language_model():
    pytest.importorskip("transformers")
    on_two_ranks(splits_a_language_model)


@pytest.mark.slow
def test_a_second_start(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TVM_SAVED_GRAPHS", "1")
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(tmp_path / "cache"))
    on_two_ranks(partial(starts, is_second=False))
    on_two_ranks(partial(starts, is_second=True))
