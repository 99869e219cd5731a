"""What a run may reuse from earlier ones: results and compiled kernels. Nothing here imports torch."""
