"""Each Triton kernel against its twin: under the interpreter on a CPU, compiled on a GPU."""
