"""`DataLoader` and its workers.

Who runs where:

- The consumer's thread reads the sampler, sends tasks, replaces dead workers and hands batches to
  the user (`engine`). The `scheduler` only decides, and knows no processes.
- Each worker process reads samples, collates them and writes the batch to slots (`worker`).
- For CUDA, one more thread receives and stages the next batch while the user works (`delivery`). It
  and the consumer's thread take turns at the engine, so neither needs a lock.

At most `prefetch_factor` batches per worker are under way, or more within the scheduler's bounds.
"""
