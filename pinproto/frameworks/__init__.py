"""Helpers for training frameworks. `import pinproto` imports none of them."""
