"""How a request is spelled and sent, and how its reply is read."""
