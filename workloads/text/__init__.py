"""Seeded text that reads as ordinary work of a coding agent."""
