"""The benchmark suites, by name."""

from dataclasses import dataclass

from torch_tvm_backend.tools.models.parsing import Shape


@dataclass(frozen=True)
class Workload:
    network: str
    """A key of `networks.NETWORKS`; a name, so that listing the workloads needs no torch."""
    shape: Shape
    dtype: str


# The default suite. The first seven are cases in which TVM's users reported it slow.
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


@dataclass(frozen=True)
class FieldWorkload:
    network: str
    """A key of `field.NETWORKS`."""
    dtype: str
    quantization: str | None = None


FIELD_WORKLOADS = {
    "llama1b_decode_b1": FieldWorkload("llama_decode_b1", "bfloat16"),
    "llama1b_decode_b16": FieldWorkload("llama_decode_b16", "bfloat16"),
    "llama1b_prefill_2k": FieldWorkload("llama_prefill", "bfloat16"),
    "llama1b_decode_b1_int8": FieldWorkload("llama_decode_b1", "bfloat16", "int8_weights"),
    "llama1b_decode_b1_int4": FieldWorkload("llama_decode_b1", "bfloat16", "int4_weights"),
    "llama1b_prefill_2k_fp8": FieldWorkload("llama_prefill", "bfloat16", "fp8_dynamic"),
    "vit_l_b32_int8": FieldWorkload("vit_large", "float16", "int8_dynamic"),
    "bert_b32_s384": FieldWorkload("padded_bert", "float16"),
    "vit_l_b32": FieldWorkload("vit_large", "float16"),
    "whisper_small_encoder": FieldWorkload("whisper_encoder", "float16"),
    "sd15_unet_b2": FieldWorkload("sd_unet", "float16"),
    "sd15_vae_decoder": FieldWorkload("sd_vae_decoder", "float16"),
    "unet3d_128": FieldWorkload("unet3d", "float16"),
    "efficientnet_v2_b32": FieldWorkload("efficientnet", "float16"),
    "faster_rcnn": FieldWorkload("faster_rcnn", "float32"),
    "mask_rcnn": FieldWorkload("mask_rcnn", "float32"),
}
ALL_WORKLOADS: dict[str, Workload | FieldWorkload] = {**WORKLOADS, **FIELD_WORKLOADS}
