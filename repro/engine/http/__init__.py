"""The OpenAI-compatible front of the engine, in vLLM's dialect."""
