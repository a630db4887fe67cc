"""Drives and watches a server, which it knows only by its process, port, log and metrics."""
