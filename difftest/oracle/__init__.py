"""The reference result and the verdict. Nothing here knows a backend. docs/verdicts.md gives the method."""
