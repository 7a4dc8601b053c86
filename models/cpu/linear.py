"""Linear layers that pick the fastest matrix product for their shape, on a CPU in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from forkwise.models.cpu import kernels

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"

# With more rows, repacking the weights pays, and the libraries are as fast as the C kernel.
_MAX_KERNEL_ROWS = 64 if AVX512 else 128
# oneDNN compiles a kernel for each shape, which a smaller matrix never earns back.
_MIN_ONEDNN_WEIGHTS = 2**16


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return fast_linear(x, self.weight, self.bias)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute what `nn.functional.linear` does, which on other devices it simply calls."""
    if not (_is_plain(x) and _is_plain(weight)) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    few = x.numel() <= _MAX_KERNEL_ROWS * weight.shape[1]
    if few and torch.is_inference_mode_enabled() and kernels.supports_linear(x, weight):
        y = kernels.linear(x, weight)
    elif not few and AVX512 and weight.numel() >= _MIN_ONEDNN_WEIGHTS:
        y = _OneDnn.apply(x.flatten(0, -2), weight)  # type: ignore[no-untyped-call]
        y = y.unflatten(0, x.shape[:-1])
    else:
        return nn.functional.linear(x, weight, bias)
    return y if bias is None else y + bias


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


class _OneDnn(torch.autograd.Function):
    """A product by oneDNN. PyTorch's own choice, MKL, is half as fast on AMD's AVX-512 CPUs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (gradient,) = ctx.saved_tensors, grad_outputs
        needs_x, needs_weight = ctx.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if needs_x else None,
            _times_transposed(gradient.T, x.T) if needs_weight else None,
        )


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product
