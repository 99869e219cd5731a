"""What decides a run's exit status: known issues and the comparison with an earlier run."""
