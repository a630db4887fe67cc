"""What the checks weigh a suspect with: controls, comparisons and the server's own noise."""
