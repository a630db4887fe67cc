"""From the checks' findings to faults: one for each incident, with its place and evidence."""
