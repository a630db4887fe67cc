"""Compiles the engine's CPU kernels. All else about the package is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("repro/engine/kernels/cpu")
kernels = Extension(
    "repro.engine.kernels.cpu._compiled",
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=[str(FOLDER / "common.h")],
    libraries=["m"],
    # The last two let loops be vectorised. Neither changes a result.
    extra_compile_args=["-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"],
    optional=True,  # Without a C compiler, the engine runs its PyTorch kernels.
    py_limited_api=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
