"""Print each workload's floor beside its measured time, as Markdown. The results must come from `bench --profile`.

With --field, print the floors of the field suite's models that are bound by their arithmetic.
"""

import argparse
import json
import math
from pathlib import Path

import torch
import torchvision  # noqa: F401  (it registers deform_conv2d)
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from torch_tvm_backend.tools import models
from torch_tvm_backend.tools.models import field
from torch_tvm_backend.tools.models.workloads import FIELD_WORKLOADS

HERE = Path(__file__).resolve().parent


def deformable_flops(x: list[int], weight: list[int], *_: object, out_shape: list[int], **__: object) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def work(spec: str) -> tuple[int, int]:
    """The FLOPs of convs and matmuls, and the bytes of inputs, weights and outputs. One sample stands for the batch."""
    model = models.load(spec, device="cpu")
    batch = model.inputs[0].shape[0]
    weights = [p for name, p in model.module.state_dict().items() if "embeddings" not in name]
    size = sum(tensor.nbytes for tensor in (*weights, *model.inputs))
    itemsize = weights[0].itemsize if weights else 8
    sample = [x[:1].float() if x.is_floating_point() else x[:1] for x in model.inputs]
    formulas = {torch.ops.torchvision.deform_conv2d: deformable_flops}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        outputs = tree_leaves(model.module.float()(*sample))
    return counter.get_total_flops() * batch, size + sum(out.numel() for out in outputs) * itemsize * batch


def print_field_floors(tflops: float) -> None:
    print("| Workload | GFLOP | Floor, ms |\n|---|--:|--:|")
    for name, workload in FIELD_WORKLOADS.items():
        if workload.dtype == "float16" and not workload.quantization:
            with torch.device("meta"):
                module, inputs = field.NETWORKS[workload.network]()
            fakes, counter = FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False)
            with fakes, torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
                module.eval()(*map(fakes.from_tensor, inputs))
            flops = counter.get_total_flops()
            print(f"| `{name}` | {flops / 1e9:.0f} | {flops / tflops / 1e9:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=HERE / "results.json")
    parser.add_argument("--tflops", type=float, default=790, help="the card's 16-bit rate; TF32 is taken as half")
    parser.add_argument("--terabytes", type=float, default=4.8, help="its memory bandwidth, per second")
    parser.add_argument("--field", action="store_true")
    arguments = parser.parse_args()
    if arguments.field:
        return print_field_floors(arguments.tflops)
    print("| Workload | GFLOP | MB | Floor, µs | Ours, µs | GPU time in our kernels |\n|---|--:|--:|--:|--:|--:|")
    for model in json.loads(arguments.results.read_text())["models"]:
        ours = next(c for c in model["contenders"] if c["backend"] == "tvm" and c["options"].get("freeze"))
        flops, size = work(model["spec"])
        rate = arguments.tflops / (2 if model["dtype"] == "float32" else 1)
        floor = max(flops / rate, size / arguments.terabytes) / 1e6
        kernels = ours["kernel_us"]
        share = sum(us for name, us in kernels.items() if name.startswith("tvm_")) / sum(kernels.values())
        figures = f"{flops / 1e9:.1f} | {size / 1e6:.1f} | {floor:.1f} | {ours['median_ms'] * 1e3:.0f} | {share:.0%}"
        print(f"| `{model['name']}` | {figures} |")


if __name__ == "__main__":
    main()
