"""The kernel's log and the engine's: where their lines come from, and what they say."""
