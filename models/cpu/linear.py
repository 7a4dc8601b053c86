"""Which routine multiplies by a weight matrix, on a CPU in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from forkwise.models.cpu import kernels

# From here on, repacking the weights pays, and the libraries are as fast as the C kernel.
_MOST_ROWS = 64 if kernels.AVX512 else 128
# oneDNN compiles a kernel for each shape, which a smaller matrix never earns back.
_LEAST_WEIGHTS = 2**16


def use_fast_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not (_is_plain(x) and _is_plain(weight)) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        few = x.numel() <= _MOST_ROWS * self.in_features
        if few and torch.is_inference_mode_enabled() and kernels.multiplies(x, weight):
            y = kernels.linear(x, weight)
        elif not few and kernels.AVX512 and weight.numel() >= _LEAST_WEIGHTS:
            y = _OneDnn.apply(x.flatten(0, -2), weight)  # type: ignore[no-untyped-call]
            y = y.unflatten(0, x.shape[:-1])
        else:
            return super().forward(x)
        return y if bias is None else y + bias


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


class _OneDnn(torch.autograd.Function):
    """PyTorch leaves float32 to MKL, which on AMD's AVX-512 processors runs at half the speed."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (gradient,) = context.saved_tensors, outer
        by_x, by_weight = context.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if by_x else None,
            _times_transposed(gradient.T, x.T) if by_weight else None,
        )


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product
