"""The public operations on a batch."""
