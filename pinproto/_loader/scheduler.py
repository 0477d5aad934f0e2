"""Decides which worker makes each batch, how many are under way, and which is delivered next.

It is a pure state machine: no process, clock or tensor appears here.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, NamedTuple, TypeVar

Work = TypeVar("Work")
Result = TypeVar("Result")

# The window never deepens past either of these.
MOST_BYTES = 512 << 20
MOST_PER_WORKER = 32
# A worker is sent about this much work at once, so that it never waits for its next task.
_QUEUE_SECONDS = 0.001
_LONGEST_QUEUE = 16
_CALM_BATCHES = 16  # delivered on time, for each step by which the window shrinks


class Policy(NamedTuple):
    workers: int
    prefetch_factor: int
    in_order: bool
    any_worker: bool  # or else the workers take turns, as torch's do
    may_deepen: bool


class Ticket(Generic[Work, Result]):
    """One batch, from its request to its delivery."""

    __slots__ = ("is_wanted", "result", "work", "worker")

    def __init__(self, work: Work, worker: int | None) -> None:
        self.work, self.worker = work, worker
        self.result: Result | None = None
        self.is_wanted = True


class Scheduler(Generic[Work, Result]):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.open: deque[Ticket[Work, Result]] = deque()  # of this pass, not yet delivered
        self.early: deque[Ticket[Work, Result]] = deque()  # a guess at the next pass
        self.unsent: deque[Ticket[Work, Result]] = deque()
        # What each worker has been sent and has not answered, wanted or not.
        self.queues: list[deque[Ticket[Work, Result]]] = [deque() for _ in range(policy.workers)]
        self._active = list(range(policy.workers))  # those that have not run out of data
        self._by_last_task = list(range(policy.workers))
        self._turn = 0
        self._least = self._most = self._depth = policy.workers * policy.prefetch_factor
        self._queue_length = policy.prefetch_factor
        self._batch_bytes = 0.0
        self._calm = 0
        self._due: Ticket[Work, Result] | None = None

    @property
    def window(self) -> int:
        return min(self._depth, self._most)

    @property
    def wants_news(self) -> bool:
        """Whether it matters to hear of every answer before the next ticket is sent."""
        return self._policy.any_worker

    def has_room(self) -> bool:
        return len(self.open) + len(self.early) < self.window and bool(self._active)

    def new_pass(self, turn: int = 0) -> None:
        """Give up on what is left of this pass. The early tickets wait to be adopted."""
        self._abandon(self.open)
        self._active, self._turn, self._due = list(range(self._policy.workers)), turn, None

    def add(self, work: Work, *, early: bool = False) -> None:
        ticket: Ticket[Work, Result] = Ticket(work, self._next_in_turn())
        (self.early if early else self.open).append(ticket)
        self.unsent.append(ticket)

    def add_done(self, work: Work, result: Result) -> None:
        """Add a ticket that needs no worker."""
        ticket: Ticket[Work, Result] = Ticket(work, None)
        ticket.result = result
        self.open.append(ticket)

    def adopt(self, work: Work) -> None:
        """The first early ticket was a right guess."""
        self.open.append(ticket := self.early.popleft())
        ticket.work = work

    def drop_early(self) -> None:
        self._abandon(self.early)

    def next_to_send(self) -> Ticket[Work, Result] | None:
        """A ticket that its `worker` should be sent now."""
        if not self.unsent:
            return None
        ticket = self.unsent[0]
        if ticket.worker is None:
            loads = list(map(len, self.queues))
            if (least := min(loads)) >= self._queue_length:
                return None
            # Of equals, the one that has waited longest for a task is likely to be free first.
            ticket.worker = next(worker for worker in self._by_last_task if loads[worker] == least)
            self._by_last_task.remove(ticket.worker)
            self._by_last_task.append(ticket.worker)
        self.queues[ticket.worker].append(self.unsent.popleft())
        return ticket

    def arrive(
        self, worker: int, result: Result, nbytes: int, seconds: float
    ) -> Ticket[Work, Result]:
        """Note a worker's answer to its oldest task, which took it `seconds`."""
        ticket = self.queues[worker].popleft()
        if ticket.is_wanted:
            ticket.result = result
        if self._policy.may_deepen and seconds:
            workers = self._policy.workers
            self._batch_bytes = max(nbytes, 0.99 * self._batch_bytes, 1)
            fits = min(int(MOST_BYTES / self._batch_bytes), MOST_PER_WORKER * workers)
            self._most = max(self._least, fits)
            quick = min(int(_QUEUE_SECONDS / seconds), _LONGEST_QUEUE)
            self._queue_length = max(self._policy.prefetch_factor, quick)
            self._depth = max(self._depth, self._queue_length * workers)
        return ticket

    def due(self) -> Ticket[Work, Result] | None:
        """The ticket to deliver next, once it has its result. It stays so until it is taken."""
        if self._due is None:
            for ticket in self.open:
                if ticket.result is not None:
                    self._due = ticket
                if self._due is not None or self._policy.in_order:
                    break
        return self._due

    def take(self, was_late: bool) -> None:
        """The due ticket is delivered."""
        assert self._due is not None
        self.open.remove(self._due)
        self._due = None
        self._calm = 0 if was_late else self._calm + 1
        if self._calm == _CALM_BATCHES:
            self._calm, self._depth = 0, max(self._least, self._depth - 1)

    def deepen(self) -> bool:
        """The due batch is late. If a worker has nothing to do, try to make room for one more."""
        if self._depth >= self._most or self.has_room() or all(self.queues):
            return False
        self._depth += 1
        return True

    def retire(self, worker: int) -> None:
        """This worker has no more data in this pass."""
        if worker in self._active:
            self._active.remove(worker)

    def lose(self, worker: int) -> None:
        """This worker died, and another has its number. Its tasks are sent again, first."""
        lost = [ticket for ticket in self.queues[worker] if ticket.is_wanted]
        self.queues[worker].clear()
        for ticket in lost if self._policy.any_worker else ():
            ticket.worker = None
        self.unsent.extendleft(reversed(lost))

    def _next_in_turn(self) -> int | None:
        policy, active = self._policy, self._active
        if policy.any_worker:
            return None
        if policy.in_order and len(active) == policy.workers:
            chosen = self._turn % policy.workers
        else:
            held = [] if policy.in_order else [ticket.worker for ticket in self.open]
            chosen = min(active, key=lambda w: (held.count(w), (w - self._turn) % policy.workers))
        self._turn = chosen + 1
        return chosen

    def _abandon(self, tickets: deque[Ticket[Work, Result]]) -> None:
        for ticket in tickets:
            ticket.is_wanted, ticket.result = False, None
        tickets.clear()
        self.unsent = deque(ticket for ticket in self.unsent if ticket.is_wanted)
