"""`DataLoader`: torch's arguments and batches, on workers of our own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from time import perf_counter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils import data

from .._compat.loading import gpu_in_use, index_sampler, reported_length
from .._devices import DeviceLike, pin_target
from .._ops.batching.collate import Collator, collate
from .._ops.move import pin_memory as pin_batch
from .._ops.options import skipped_names
from .._pipeline.destination import Destination, check_map
from .._pipeline.sources import samples_afresh
from .._pipeline.stages import Pin
from .._transport.shared_collate import SharedCollate, unwrapped
from ..fields import Fields
from ..protocols import PinMemoryMap, Skip
from .announcing import ListeningIterator, listen
from .delivery import Delivery, Moving, Uploading
from .dispatch import Dispatcher
from .engine import Engine
from .freedom import DefaultFactor, may_start_early, policy_for
from .iterator import LoaderIterator, Owner
from .local import LocalRunner
from .messages import Job
from .order import Order, SeededOrder, StreamOrder
from .passes import Pass, Runner
from .pool import Pool
from .position import Position
from .recorder import Recorder
from .samplers import Epochs, Samplers
from .seeding import Seeding, draw_seed
from .stats import Stats, summarize

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with a faster way from the workers to the device.

    It takes all of torch's arguments. Without `seed`, it reads the same samples and makes the same
    random draws as torch's does. The default `collate_fn` is `pinproto.collate`.

    Args:
        device: Where batches arrive. For CUDA they are uploaded ahead on a side stream. For any
            other device nothing is pinned, whatever `pin_memory` says.
        seed: Makes each epoch depend on this number and the epoch alone, whatever the number of
            workers. The loader then also replaces a worker that dies.
        fields: How to batch and move particular fields. See `pinproto.fields`.
        dtype: As for `to`. Needs `device`.
        skip: As for `to`. Needs `device`.
        pin_memory_map: Called as `pin_memory_map(batch, device)` to pin a batch.

    Raises:
        ValueError: If arguments contradict each other, or `device` is unknown.

    Examples:
        >>> import pinproto
        >>> dataset = [{"id": i} for i in range(4)]
        >>> list(pinproto.DataLoader(dataset, batch_size=2, device="cpu"))
        [{'id': tensor([0, 1])}, {'id': tensor([2, 3])}]
    """

    _snapshot_every = 0  # see `Job`; any other number makes the loader keep its position
    _dataset_epoch: int | None = None  # what `set_epoch` last told the dataset
    _has_told_dataset = False  # since the latest pass began
    _ranks_split_one_stream = False  # each reads all of it, so they must draw alike

    # Lightning rebuilds a loader from this signature, and from attributes of the same names.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: DeviceLike | None = None,
        seed: int | None = None,
        fields: Fields | None = None,
        dtype: torch.dtype | None = None,
        skip: Skip = (),
        pin_memory_map: PinMemoryMap = pin_batch,
    ) -> None:
        check_map(pin_memory_map)
        self.device, self.pin_memory_map, self.fields = device, pin_memory_map, fields
        self.dtype, self.skip = dtype, skipped_names(skip)
        self.seed = None if seed is None else whole_number("seed", seed)
        self._epochs, self._recorder = Epochs(), Recorder()
        if (destination := self._destination()) and destination.device.type == "cuda":
            pin_memory = True  # for accelerate, which builds a stock loader from our attributes
        collator = Collator(fields)
        has_batches = batch_size is not None or batch_sampler is not None
        if collate_fn is collate or (collate_fn is None and has_batches):
            collate_fn = collator if fields else collate
        if prefetch_factor is None and num_workers > 0:
            prefetch_factor = DefaultFactor(2)
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        if self.seed is not None or self._snapshot_every:
            listen(self, made_sampler=sampler is None)
        if self.seed is not None:
            self._epochs.watch(
                Samplers(self.batch_sampler if self.batch_sampler is not None else self.sampler)
            )

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The collate function. With workers it is as `shared_collate` returns it."""
        # So that the stock loader that accelerate builds from ours keeps the fast hand-off.
        if "collate_fn" not in vars(self):
            raise AttributeError("collate_fn")
        own: Callable[[Any], Any] = vars(self)["collate_fn"]
        return SharedCollate(own) if self.num_workers and own is not None else own

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = collate_fn

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not (self.persistent_workers and self.num_workers):
            return self._start_pass(None)
        last: Any = self._iterator
        iterator: Any = self._start_pass(None if last is None else last._owner)
        self._iterator = iterator  # which keeps the workers alive
        return iterator  # type: ignore[no-any-return]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A sampler or dataset with `set_epoch` is told too.

        Args:
            epoch: Counted from 0.

        Examples:
            >>> import pinproto
            >>> loader = pinproto.DataLoader(range(8), 8, shuffle=True, seed=0)
            >>> first, second = next(iter(loader)), next(iter(loader))
            >>> loader.set_epoch(1)
            >>> next(iter(loader)).equal(second)
            True
        """
        epoch = whole_number("epoch", epoch)
        self._epochs.set(epoch, Samplers(index_sampler(self)))
        self._tell_dataset(epoch)

    def stats(self, *, reset: bool = False) -> Stats:
        """Say whether the loop has been waiting for data, and why.

        Args:
            reset: Start counting afresh. Otherwise the figures cover every pass so far.

        Returns:
            The figures as data, which also print as a short report.

        Examples:
            >>> import pinproto
            >>> loader = pinproto.DataLoader(range(8), 4)
            >>> batches = list(loader)
            >>> loader.stats().batches
            2
        """
        stats = summarize(self._recorder, self.num_workers, self.persistent_workers)
        if reset:
            self._recorder.reset()
        return stats

    def _tell_dataset(self, epoch: int) -> None:
        if (set_epoch := getattr(self.dataset, "set_epoch", None)) is not None:
            set_epoch(epoch)
            self._dataset_epoch, self._has_told_dataset = epoch, True

    def _may_read_ahead(self) -> bool:
        is_seeded = self.seed is not None or bool(self._snapshot_every)
        ends_with_pass = self.num_workers > 0 and not self.persistent_workers
        return ends_with_pass and not is_seeded and samples_afresh(self)

    def _get_iterator(self) -> Any:
        return self._start_pass(None)  # a subclass may call this, or torch's `__iter__`

    def _start_pass(self, owner: Owner | None) -> LoaderIterator:
        """Start a pass, on the workers of `owner` if they are still fit for one."""
        started = perf_counter()
        if owner is not None and not (owner.runner.can_go_on and owner.runner.job.workers):
            owner.runner.close()
            owner = None
        samplers = Samplers(index_sampler(self))
        seeding = self._seeding(samplers)
        if seeding is None:
            new, base_seed = self._pass_as_torch_draws_it(samplers, owner is None)
        else:
            new, base_seed = self._seeded_pass(samplers, seeding), 0
        if owner is None:
            saved = new.position.first_epoch if new.position and new.resumes else None
            first_epoch = saved if saved is not None and self.persistent_workers else new.epoch
            owner = Owner(self._runner(self._job(base_seed, seeding, first_epoch), samplers))
        elif self._has_told_dataset:
            new.dataset_epoch = self._dataset_epoch  # the workers have older copies
        self._has_told_dataset = False
        if new.position is not None:
            new.position.first_epoch = owner.runner.job.first_epoch
        try:
            owner.runner.begin(new)
        except BaseException:
            owner.runner.close()
            raise
        self._recorder.starting += perf_counter() - started
        return self._iterator_over(owner, samplers, new)

    def _iterator_over(self, owner: Owner, samplers: Samplers, new: Pass) -> LoaderIterator:
        if self.seed is None:
            return LoaderIterator(owner, samplers.outer)
        return ListeningIterator(owner, samplers, self, new)

    def _seeding(self, samplers: Samplers) -> Seeding | None:
        if self.seed is None:
            return None
        # Ranks that are given the same samples, as in tensor parallelism, must draw alike.
        rank = ranks()[0] if samplers.rank is None else samplers.rank
        return Seeding(self.seed, 0 if self._ranks_split_one_stream else rank, is_explicit=True)

    def _pass_as_torch_draws_it(self, samplers: Samplers, is_new: bool) -> tuple[Pass, int]:
        """The pass and the workers' seed, with each draw and `iter` in the order of torch's."""
        base_seed, shared_seed = 0, None
        if is_new:
            shared_seed = self._shared_seed()
            batches = iter(samplers.outer)
            base_seed = draw_seed(self.generator)
        if self.num_workers:
            batches = iter(samplers.outer)
            again = self._shared_seed()  # which new workers of torch's never get
            shared_seed = shared_seed if is_new else again
        new = Pass(0, Order(0, batches), shared_seed, None, False, reported_length(self))
        return new, base_seed

    def _shared_seed(self) -> int | None:
        """A seed that a DataPipe has in every worker of every rank."""
        if not isinstance(self.dataset, data.IterDataPipe):
            return None
        return _as_on_rank_0(draw_seed(self.generator))

    def _seeded_pass(self, samplers: Samplers, seeding: Seeding) -> Pass:
        epoch, sampler_epoch = self._epochs.begin(samplers, seeding.is_explicit)
        position, resumes = self._position_for(epoch)
        position.sampler_epoch, position.dataset_epoch = sampler_epoch, self._dataset_epoch
        is_stateful = bool(self._snapshot_every)
        if isinstance(self.dataset, data.IterableDataset):
            order: Order = StreamOrder(position)
        else:
            batches = self.batch_sampler is not None
            order = SeededOrder(samplers, batches, seeding, position, is_stateful, resumes)
        shared_seed = None
        if isinstance(self.dataset, data.IterDataPipe):
            shared_seed = seeding.derive(epoch, "pipes", by_rank=False) >> 64
            if not seeding.is_explicit:  # each rank drew a seed of its own
                shared_seed = _as_on_rank_0(shared_seed)
        kept = position if is_stateful else None
        return Pass(epoch, order, shared_seed, kept, resumes, reported_length(self))

    def _position_for(self, epoch: int) -> tuple[Position, bool]:
        """Where the new pass starts, and whether that was loaded from a state."""
        return Position(epoch), False

    def _job(self, base_seed: int, seeding: Seeding | None, first_epoch: int) -> Job:
        batches = self.batch_sampler is not None
        rank, world_size = ranks()
        return Job(
            dataset=self.dataset,
            collate_fn=unwrapped(self.collate_fn, batches),
            worker_init_fn=self.worker_init_fn,
            is_iterable=isinstance(self.dataset, data.IterableDataset),
            batches=batches,
            batch_size=getattr(self.batch_sampler, "batch_size", None),
            drop_last=self.drop_last,
            workers=self.num_workers,
            base_seed=base_seed,
            seeding=seeding,
            first_epoch=first_epoch,
            snapshot_every=self._snapshot_every,
            rank=rank,
            world_size=world_size,
        )

    def _runner(self, job: Job, samplers: Samplers) -> Runner:
        delivery = self._delivery()
        if not job.workers:
            if self.timeout:
                raise ValueError("timeout needs num_workers > 0")
            return LocalRunner(job, delivery, self._recorder)
        self.check_worker_number_rationality()
        policy = policy_for(self, job, samplers)
        context = self.multiprocessing_context or torch.multiprocessing.get_context()
        pool = Pool(context, job, delivery.sizing, may_replace=self.seed is not None)
        dispatcher = Dispatcher(
            pool, job, policy, may_start_early(self, job, policy), self._recorder
        )
        persists = self.persistent_workers
        return Engine(dispatcher, job, delivery, self._recorder, self.timeout, persists)

    def _destination(self) -> Destination | None:
        if self.device is not None:
            return Destination(self.device, self.dtype, self.skip, self.fields)
        if self.dtype is not None or self.skip:
            raise ValueError("dtype and skip apply to the move, so they need device= as well")
        return None

    def _delivery(self) -> Delivery:
        has_own_map = self.pin_memory_map is not pin_batch
        if (destination := self._destination()) is not None:
            if (uploader := destination.uploader()) is None:
                return Moving(destination.move_on_delivery())
            return Uploading(
                uploader, Pin(self.pin_memory_map, uploader.gpu) if has_own_map else None
            )
        if not self.pin_memory:
            return Delivery(None)
        target = pin_target(self.pin_memory_device or None)
        if target.type == "cuda":
            target = target if self.pin_memory_device else gpu_in_use(target)
            return Delivery(Pin(self.pin_memory_map, target), target)
        return Delivery(Pin(self.pin_memory_map, target) if has_own_map else None)


def ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _as_on_rank_0(number: int) -> int:
    if ranks()[1] == 1:
        return number
    shared = torch.tensor(number, device="cpu")
    group: Any = dist.new_group(backend="gloo")
    dist.broadcast(shared, src=0, group=group)
    dist.destroy_process_group(group)
    return int(shared)


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
