"""`repro hunt`: searches a server for distinct bugs, and confirms and shrinks each of them."""
