"""The commands with many boots: `ab`, `bisect` and `selftest`. Each boot is an ordinary soak."""
