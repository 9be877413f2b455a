"""The benchmark suite. The first seven are cases in which TVM's users reported it slow."""

from dataclasses import dataclass

from torch_tvm_backend.tools.models.parsing import Shape


@dataclass(frozen=True)
class Workload:
    network: str
    """A key of `networks.NETWORKS`; a name, so that listing the workloads needs no torch."""
    shape: Shape
    dtype: str


WORKLOADS = {
    "unet_fp16_b1": Workload("unet", (1, 1, 256, 256), "float16"),
    "googlenet_b64": Workload("googlenet", (64, 3, 224, 224), "float32"),
    "googlenet_b1": Workload("googlenet", (1, 3, 224, 224), "float32"),
    "stem7x7": Workload("stem", (1, 3, 1200, 800), "float32"),
    "roi_head_b1000": Workload("roi_head", (1000, 1024, 7, 7), "float32"),
    "argsort_56k": Workload("argsort", (1, 56250), "float32"),
    "deform_3x64": Workload("deform_3_to_64", (1, 3, 224, 224), "float32"),
    "deform_256_fp16": Workload("deform_256_to_256", (2, 256, 64, 64), "float16"),
    "resnet50_fp16_b1": Workload("resnet50", (1, 3, 224, 224), "float16"),
    "resnet50_fp16_b64": Workload("resnet50", (64, 3, 224, 224), "float16"),
    "mobilenet_v2_fp16_b1": Workload("mobilenet_v2", (1, 3, 224, 224), "float16"),
    "bert_fp16_b1": Workload("bert", (1, 128), "float16"),
}
