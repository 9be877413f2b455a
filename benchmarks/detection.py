"""Times `nms` and `roi_align` on a GPU, beside torchvision's."""

from functools import partial
from statistics import median

import torch
from torchvision import ops

from torch_tvm_backend.dispatch.turns import alone_on
from torch_tvm_backend.tools.bench.timing import time_calls


def boxes_in_image(count, device):
    """Of up to 300 pixels a side, in an image of 1216 x 800."""
    corners = torch.rand(count, 2, device=device) * torch.tensor([916, 500], device=device)
    return torch.cat([corners, corners + 300 * torch.rand(count, 2, device=device)], 1)


def compare(name, function, *inputs):
    compiled = torch.compile(function, backend="tvm", fullgraph=True, options={"strict": True})
    calls, device = [partial(each, *inputs) for each in (function, compiled)], inputs[0].device
    torch.testing.assert_close(*(call() for call in calls), rtol=1e-4, atol=1e-4)
    with alone_on(device):
        rounds = [[time_calls(call, 20, device)[0] for call in calls] for _ in range(8)][1:]
    theirs, ours = map(median, zip(*rounds, strict=True))
    print(f"{name}: torchvision {theirs:.3f} ms, ours {ours:.3f} ms")


@torch.no_grad()
def main():
    torch.manual_seed(0)
    device = torch.device("cuda", 0)
    print(torch.cuda.get_device_name(device))
    boxes, scores = boxes_in_image(4000, device), torch.randperm(4000, device=device).float()
    compare("nms", lambda boxes, scores: ops.nms(boxes, scores, 0.7), boxes, scores)
    features = torch.randn(1, 256, 200, 304, device=device)
    regions = torch.nn.functional.pad(boxes_in_image(1000, device), (1, 0))  # all in image 0
    compare("roi_align", lambda x, regions: ops.roi_align(x, regions, 7, 0.25, 2), features, regions)


if __name__ == "__main__":
    main()
