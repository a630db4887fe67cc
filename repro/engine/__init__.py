"""The embedded inference server. It imports none of the harness."""
