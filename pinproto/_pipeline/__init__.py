"""Stages batches ahead of the consumer: threads, the side stream and checkpoints."""
