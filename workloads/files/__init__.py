"""Traffic that users bring: `--trace` and `--prompts`."""
