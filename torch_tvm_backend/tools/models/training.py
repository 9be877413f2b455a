"""Any model's training step: the forward pass with a loss, the backward pass and a fused AdamW."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_tvm_backend.input_errors import InputError


class Loss(nn.Module):
    """A scalar output is the loss. Rows are taken for logits and get made-up labels, and all else is squared."""

    def __init__(self, model: nn.Module, device: torch.device, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model, self._device, self._autocast = model.train(), device.type, autocast

    def forward(self, *inputs: Any) -> torch.Tensor:
        with torch.autocast(self._device, self._autocast, enabled=self._autocast is not None):
            leaves = tree_leaves(self.model(*inputs))
            outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
            if not outputs:
                raise InputError("none of its outputs has a gradient")
            if outputs[0].dim() == 0:
                return torch.stack([each for each in outputs if each.dim() == 0]).sum()
            if outputs[0].dim() not in (2, 3):
                return nn.functional.mse_loss(outputs[0], torch.zeros_like(outputs[0]))
            logits = outputs[0].flatten(0, -2)
            return nn.functional.cross_entropy(
                logits, torch.arange(len(logits), device=logits.device) % logits.shape[1]
            )


class Training(nn.Module):
    """A call gives what can be checked: the loss and the gradients, or for a random model whether they are finite."""

    def __init__(self, model: nn.Module, device: torch.device, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.loss = Loss(model, device, autocast)
        self.is_random = False  # as the first call in eager finds out
        self._run_loss: list[Callable[..., torch.Tensor]] = []  # in a list, so that it is no submodule
        self._optimizer: torch.optim.Optimizer | None = None
        self._generator = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state

    def use(self, compiled_loss: Callable[..., torch.Tensor]) -> None:
        """With a learning rate of 0 a step does all its work, and the weights stay as the reference has them."""
        self._run_loss = [compiled_loss]
        self._optimizer = torch.optim.AdamW(self._weights(), lr=0, fused=True)

    def _weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    @torch.enable_grad()
    def step(self, *inputs: Any) -> None:
        assert self._optimizer is not None
        self._run_loss[0](*inputs).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.enable_grad()
    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        if self._run_loss:
            loss = self._run_loss[0](*inputs)
        else:
            before, loss = self._generator(), self.loss(*inputs)
            self.is_random |= not torch.equal(before, self._generator())
        gradients = torch.autograd.grad(loss, self._weights(), materialize_grads=True)
        results = loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])
        return tuple(each.isfinite().all() for each in results) if self.is_random else results
