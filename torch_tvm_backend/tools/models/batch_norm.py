"""Random batch-norm parameters under which an untrained network behaves like a trained one."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from torch_tvm_backend.tools.models.parsing import Shape

_CALIBRATION_BATCH = 4


@torch.no_grad()
def randomize_batch_norms(module: nn.Module, sample_shape: Shape) -> nn.Module:
    """Draw each batch norm's parameters, and its statistics from around those of a random batch.

    With the default statistics, a deep network's activations vanish or overflow float16, and its output
    stops depending on its input, so a wrong kernel would pass for a right one. Returns the module in eval mode.
    """
    module.eval()
    norms = [norm for norm in module.modules() if isinstance(norm, _BatchNorm) and norm.track_running_stats]
    # Each norm is set as the batch reaches it, so that later ones see the effect of earlier ones.
    hooks = [norm.register_forward_pre_hook(_fit_to_input) for norm in norms]
    if hooks:
        module(torch.randn(_CALIBRATION_BATCH, *sample_shape))
    for hook in hooks:
        hook.remove()
    return module


def _fit_to_input(norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    assert isinstance(norm, _BatchNorm) and norm.running_mean is not None and norm.running_var is not None
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), dim=1)
    # The floor keeps a nearly constant channel from amplifying rounding errors.
    variance = variance + 0.1 * variance.mean() + 1e-4
    norm.running_mean.copy_(mean + 0.1 * variance.sqrt() * torch.randn_like(mean))
    norm.running_var.copy_(variance * torch.empty_like(variance).uniform_(0.8, 1.25))
    if norm.affine:
        norm.weight.uniform_(0.5, 1.0)
        # A positive shift keeps most ReLUs open; with half of them shut, a deep random network is chaotic.
        norm.bias.normal_(0.4, 0.1)
