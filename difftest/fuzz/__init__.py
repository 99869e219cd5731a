"""New programs, steered by what has been tried and found. docs/fuzzing.md gives the method."""
