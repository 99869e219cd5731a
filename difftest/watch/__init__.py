"""`difftest watch`: checking the graphs that a user's script compiles, in the script's own process."""
