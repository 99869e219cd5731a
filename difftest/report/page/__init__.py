"""The report's templates, style and scripts."""
