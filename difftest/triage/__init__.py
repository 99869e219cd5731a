"""From results to bug reports: grouping, reduction, blame and reproducers."""
