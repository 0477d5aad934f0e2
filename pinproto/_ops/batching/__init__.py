"""From samples to a batch and back: collate, cut, join and gather."""
