"""A layer's matrix product, through the library that is fastest for it."""

import torch
from torch import Tensor
from torch.nn import functional as F

# oneDNN compiles and keeps a kernel for each shape. So it only gets the row counts that come again
# and again, which are those of padded batches and of whole prompt chunks.
ONEDNN_ROWS = {*range(8, 513, 8), 1024, 2048} if torch.backends.mkldnn.is_available() else set()


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """On AMD's processors, oneDNN takes half the time of the MKL that torch would call."""
    is_plain = (
        x.is_cpu and x.dtype == torch.float32 and not (x.requires_grad or weight.requires_grad)
    )
    if is_plain and x.numel() // x.shape[-1] in ONEDNN_ROWS:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return product
    return F.linear(x, weight)
