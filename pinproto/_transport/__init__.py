"""Carries batches from a DataLoader worker to the main process through reused shared memory.

A worker writes each batch into a *slot*, an anonymous file that it owns, and sends a short
`Receipt` through the loader's queue. The main process maps the slot, takes a *lease* on it, and
writes to the slot's header when the lease ends. Until then the worker uses other slots, so it
never waits and never overwrites.

    | header | large tensors and arrays, page-aligned | small tensors | the pickled batch |
"""
