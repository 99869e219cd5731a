"""Exemptions: where PyTorch leaves a result open, and what is still checked there."""
