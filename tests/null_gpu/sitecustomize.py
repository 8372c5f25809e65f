"""Python imports this at start-up, so every process on the null device, such as a study's worker, gets it.

cuDNN can't run there, so its convolutions and batch norm are replaced by ones that only give the right shapes.
Compiling is slow, and is skipped unless NULL_COMPILE is set.
"""

import ctypes
import os
import warnings

import torch
from torch._prims_common import suggest_memory_format

device = ctypes.CDLL(os.environ["LD_PRELOAD"])
aten = torch.ops.aten


def get_counter(name):
    """Return one of device.c's counters. Its `.value` can be read and set."""
    return ctypes.c_long.in_dll(device, f"null_{name}")


def launch_kernel_for(x, weight):
    """Count a kernel launch, and return the memory format that cuDNN would give its result."""
    device.null_launch(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    formats = suggest_memory_format(x), suggest_memory_format(weight)
    return torch.channels_last if torch.channels_last in formats else torch.contiguous_format


def convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    assert x.dtype == weight.dtype and x.device == weight.device and x.shape[1] == weight.shape[1] * groups
    output_size = []
    for axis in (0, -1):
        kernel_extent = dilation[axis] * (weight.shape[2:][axis] - 1) + 1
        output_size.append((x.shape[2:][axis] + 2 * padding[axis] - kernel_extent) // stride[axis] + 1)
    layout = launch_kernel_for(x, weight)
    return torch.empty((len(x), len(weight), *output_size), dtype=x.dtype, device=x.device, memory_format=layout)


def convolution_backward(gradient, x, weight, *options):
    needs_x_gradient, needs_weight_gradient, needs_bias_gradient = options[-1]
    layout = launch_kernel_for(x, weight)
    return (
        torch.empty_like(x, memory_format=layout) if needs_x_gradient else None,
        torch.empty_like(weight, memory_format=layout) if needs_weight_gradient else None,
        weight.new_empty(len(weight)) if needs_bias_gradient else None,
    )


def batch_norm(x, *arguments):
    return *aten.native_batch_norm(x, *arguments), x.new_empty(0, dtype=torch.uint8)


def batch_norm_backward(x, gradient, weight, mean, variance, saved_mean, saved_variance, epsilon, reserve):
    statistics = mean, variance, saved_mean, saved_variance
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, epsilon, [True] * 3)


with warnings.catch_warnings(action="ignore"):  # about overriding kernels
    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", convolution, "CUDA")
    library.impl("convolution_backward", convolution_backward, "CUDA")
    library.impl("cudnn_batch_norm", batch_norm, "CUDA")
    library.impl("cudnn_batch_norm_backward", batch_norm_backward, "CUDA")

real_compile = torch.compile
if not os.environ.get("NULL_COMPILE"):
    torch.compile = lambda function, **options: function
