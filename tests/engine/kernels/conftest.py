from importlib import import_module

import pytest
import torch

from repro.engine.kernels import reference


@pytest.fixture
def gpu():
    return pytest.importorskip("repro.engine.kernels.gpu", reason="Triton is only built for Linux")


@pytest.fixture
def cpu(random):
    if random.device != "cpu":
        pytest.skip("the C kernels run only on a CPU")
    return import_module("repro.engine.kernels.cpu")


@pytest.fixture(params=["cpu", "gpu"])
def fused(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["reference", "cpu", "gpu"])
def either(request):
    return reference if request.param == "reference" else request.getfixturevalue(request.param)


# The interpreter has no bf16 arithmetic.
@pytest.fixture(
    params=[
        ("cpu", torch.float32),
        pytest.param(("cuda", torch.float32), marks=pytest.mark.gpu),
        pytest.param(("cuda", torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=["cpu", "cuda", "cuda-bf16"],
)
def random(request):
    """Makes seeded activations; `wide=True` makes fp32 weights and state."""
    device, dtype = request.param
    generator = torch.Generator().manual_seed(0)

    def make(*shape, wide=False):
        return torch.randn(*shape, generator=generator).to(device, torch.float32 if wide else dtype)

    make.device, make.dtype = device, dtype
    return make
