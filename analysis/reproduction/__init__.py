"""From a recorded fault to what is sent to its maintainers: a case, its script and its issue."""
