"""Carries batches from a worker to the main process through reused shared memory.

A *slot* is an anonymous file that both processes map. The worker's `Writer` gives each large tensor
or array a slot of its own, and puts the small ones and the pickled batch in one more, the *bundle*.
It sends a short `Package` that names those slots.

The main process turns the package into a `Parcel`, which holds a *lease* on each slot. Small
tensors are copied out. A large one is a view of its slot, and its storage holds the lease. When a
lease ends, a flag in the slot's header tells the worker. Until then the worker uses other slots,
so it never waits and never overwrites.
"""
