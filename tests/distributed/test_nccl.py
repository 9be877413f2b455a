"""NCCL on one card, in a process of its own. With one rank a gather is a copy, which a faulty graph would skip."""

import pytest
from exported_models import run_python

SCRIPT = """
import gc, sys, torch, torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch_tvm_backend.compiler import observe

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
torch.set_grad_enabled(False)
first, second = (torch.nn.Linear(256, 256).cuda() for _ in range(2))

def function(x):
    gathered = funcol.all_gather_tensor(first(x).relu(), 0, dist.group.WORLD)
    return funcol.all_reduce(second(gathered), "sum", dist.group.WORLD).tanh() + x

def check(way):
    options = {"strict": True, "capture_collectives": way == "ours"}
    run, inputs = torch.compile(function, backend="tvm", fullgraph=True, options=options), []
    with observe() as seen:
        run(own := torch.randn(64, 256, device="cuda"))
    if way == "users":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = run(own)
        run = lambda x: (own.copy_(x), graph.replay(), result)[-1]
    for _ in range(6):
        inputs.append(x := torch.randn(64, 256, device="cuda"))
        torch.testing.assert_close(run(x), function(x), atol=1e-4, rtol=1e-4)
    program = seen[0].program
    print("sections", len(program.main.sections), "graphs", sum(len(each.graphs) for each in program.replays))

check(sys.argv[1])
torch.compiler.reset(), gc.collect()
dist.destroy_process_group()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "wanted"), [("split", "sections 5 "), ("ours", "sections 1 graphs 1"), ("users", "sections 5 graphs 0")]
)
def test_collectives_between_graphs_and_inside_one(way, wanted):
    assert wanted in run_python(SCRIPT, way)
