"""What the machine says: the kernel log, NVML, processes, the engine's log and its metrics."""
