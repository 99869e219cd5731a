"""Running cases on backends. The coordinator imports no torch: all tensor work happens in workers."""
