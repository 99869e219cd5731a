"""Starting, calling and ending workers. Nothing here imports torch."""
