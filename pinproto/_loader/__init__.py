"""`DataLoader` and its workers."""
