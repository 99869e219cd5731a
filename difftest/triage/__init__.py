"""From results to bug reports: grouping, reduction, blame, reproducers, known issues and comparing runs."""
