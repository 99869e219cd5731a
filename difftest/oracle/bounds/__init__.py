"""Error analysis: how far rounding may move each element of a call's results."""
