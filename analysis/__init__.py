"""What it means: the run record, the checks, the verdict and the report."""
