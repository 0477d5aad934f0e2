"""Takes a batch apart and puts it together. Nothing here moves data."""
