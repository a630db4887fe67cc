"""The parts that workloads and checks build their requests from."""
