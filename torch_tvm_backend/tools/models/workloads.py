"""The benchmark suites, by name."""

from dataclasses import dataclass

from torch_tvm_backend.tools.models.parsing import Shape


@dataclass(frozen=True)
class Workload:
    network: str
    """A key of `networks.NETWORKS` or `field.NETWORKS`; a name, so that listing the workloads needs no torch."""
    dtype: str
    quantization: str | None = None
    shape: Shape = ()  # the field suite's networks bring their own inputs


# The default suite. The first seven are cases in which TVM's users reported it slow.
WORKLOADS = {
    "unet_fp16_b1": Workload("unet", "float16", shape=(1, 1, 256, 256)),
    "googlenet_b64": Workload("googlenet", "float32", shape=(64, 3, 224, 224)),
    "googlenet_b1": Workload("googlenet", "float32", shape=(1, 3, 224, 224)),
    "stem7x7": Workload("stem", "float32", shape=(1, 3, 1200, 800)),
    "roi_head_b1000": Workload("roi_head", "float32", shape=(1000, 1024, 7, 7)),
    "argsort_56k": Workload("argsort", "float32", shape=(1, 56250)),
    "deform_3x64": Workload("deform_3_to_64", "float32", shape=(1, 3, 224, 224)),
    "deform_256_fp16": Workload("deform_256_to_256", "float16", shape=(2, 256, 64, 64)),
    "resnet50_fp16_b1": Workload("resnet50", "float16", shape=(1, 3, 224, 224)),
    "resnet50_fp16_b64": Workload("resnet50", "float16", shape=(64, 3, 224, 224)),
    "mobilenet_v2_fp16_b1": Workload("mobilenet_v2", "float16", shape=(1, 3, 224, 224)),
    "bert_fp16_b1": Workload("bert", "float16", shape=(1, 128)),
}
FIELD_WORKLOADS = {
    "llama1b_decode_b1": Workload("llama_decode_b1", "bfloat16"),
    "llama1b_decode_b16": Workload("llama_decode_b16", "bfloat16"),
    "llama1b_prefill_2k": Workload("llama_prefill", "bfloat16"),
    "llama1b_decode_b1_int8": Workload("llama_decode_b1", "bfloat16", "int8_weights"),
    "llama1b_decode_b1_int4": Workload("llama_decode_b1", "bfloat16", "int4_weights"),
    "llama1b_prefill_2k_fp8": Workload("llama_prefill", "bfloat16", "fp8_dynamic"),
    "vit_l_b32_int8": Workload("vit_large", "float16", "int8_dynamic"),
    "bert_b32_s384": Workload("padded_bert", "float16"),
    "vit_l_b32": Workload("vit_large", "float16"),
    "whisper_small_encoder": Workload("whisper_encoder", "float16"),
    "sd15_unet_b2": Workload("sd_unet", "float16"),
    "sd15_vae_decoder": Workload("sd_vae_decoder", "float16"),
    "unet3d_128": Workload("unet3d", "float16"),
    "efficientnet_v2_b32": Workload("efficientnet", "float16"),
    "faster_rcnn": Workload("faster_rcnn", "float32"),
    "mask_rcnn": Workload("mask_rcnn", "float32"),
}
ALL_WORKLOADS = WORKLOADS | FIELD_WORKLOADS
