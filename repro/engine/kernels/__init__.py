"""Device code. Each Triton kernel has a plain fp32 PyTorch twin, which also serves on a CPU."""
