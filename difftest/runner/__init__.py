"""Scheduling cases on workers, GPUs and nodes. Nothing here imports torch."""
