"""A layer's matrix product, through the library that is fastest for it."""

import torch
from torch import Tensor
from torch.nn import functional as F

# oneDNN compiles and keeps a kernel for each shape. So it only gets the row counts that come again
# and again, which are those of padded batches and of whole prompt chunks.
ONEDNN_ROWS = {*range(8, 513, 8), 1024, 2048}
# On AMD's processors the MKL that torch would call leaves AVX-512 unused, and takes twice as long
# as oneDNN. Without AVX-512 both compute equally fast, and a call of oneDNN costs more.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    is_plain = (
        x.is_cpu and x.dtype == torch.float32 and not (x.requires_grad or weight.requires_grad)
    )
    if PREFERS_ONEDNN and is_plain and x.numel() // x.shape[-1] in ONEDNN_ROWS:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return product
    return F.linear(x, weight)
