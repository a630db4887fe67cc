"""`shrink`: from a recorded fault to the least traffic that still shows it."""
