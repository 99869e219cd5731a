"""Checking whole models: loading and calling them, and the checks of docs/models.md."""
