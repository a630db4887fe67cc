import os
import sys

import pytest
import torch

torch.set_num_threads(1)
# transformers is the reference on the CPU, but would call FLA's GPU kernels if it found them.
sys.modules["fla"] = None
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.fail("the GPU tests need a CUDA GPU")
    return request.param
