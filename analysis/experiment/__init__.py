"""What many runs say together: whether arms differ, and which version brought a fault."""
