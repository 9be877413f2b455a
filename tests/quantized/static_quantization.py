"""Models that PT2E has calibrated and converted."""

import pytest
import torch

aten = torch.ops.aten
PRODUCTS = (aten.conv2d.default, aten.linear.default)


def converted(model, x, activations="uint8"):
    """Residuals and the inputs of products and of pooling are quantized. Weights have a scale for each channel."""
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

    dtype = getattr(torch, activations)
    whole = QuantizationSpec(
        dtype, MinMaxObserver, torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.per_tensor_affine
    )
    by_channel = QuantizationSpec(torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, 0)

    def specs_of(node):
        if node.target in PRODUCTS:
            return {node.args[0]: whole, node.args[1]: by_channel}
        if node.target in (aten.add.Tensor, aten.add_.Tensor):
            return {node.args[1]: whole}
        return {node.args[0]: whole} if node.target is aten.max_pool2d.default else {}

    class Annotator(Quantizer):
        def annotate(self, module):
            for node in module.graph.nodes:
                if specs := specs_of(node):
                    node.meta["quantization_annotation"] = QuantizationAnnotation(specs, _annotated=True)
            return module

        def validate(self, module):
            pass

    with torch.no_grad():
        prepared = pt2e.prepare_pt2e(torch.export.export(model, (x,)).module(), Annotator())
        prepared(x)
        return pt2e.convert_pt2e(prepared)
