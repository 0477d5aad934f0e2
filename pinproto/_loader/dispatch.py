"""Keeps the workers busy: joins the sampler, the scheduler and the pool."""

from __future__ import annotations

from typing import TypeAlias

from .._transport.reader import Parcel
from .._tree.diagnostics import warn_caller
from .._tree.search import SCALARS
from .channel import Message
from .messages import COLLATING, END, FAILURE, IDLE, NO_TIME, SENDING, Begin, Job, Progress
from .order import Order
from .passes import Pass
from .pool import Answer, Pool, Worker
from .position import Request
from .reading import brief
from .recorder import Recorder
from .scheduler import MOST_BYTES, Policy, Scheduler, Ticket
from .streams import is_hub_stream

BatchTicket: TypeAlias = Ticket[Request, Answer]

_MOST_SILENT_DEATHS = 4  # in a row, of workers with one number that never answered


class WorkerDied(RuntimeError):
    pass


class Dispatcher:
    def __init__(
        self, pool: Pool, job: Job, policy: Policy, starts_early: bool, recorder: Recorder
    ) -> None:
        self.pool, self._job, self._recorder = pool, job, recorder
        self.scheduler: Scheduler[Request, Answer] = Scheduler(policy)
        self._starts_early = starts_early
        self._guess: Order | None = None
        self._has_guessed, self._passes = False, 0
        self._dataset_epoch: int | None = None
        self._progress: list[Progress] = []  # of each worker's stream, as of its last answer
        self._silent_deaths = [0] * job.workers
        self._pass: Pass

    def begin(self, new: Pass) -> None:
        self._pass, self._guess, self._has_guessed = new, None, False
        self._passes += 1
        if new.dataset_epoch is not None:
            self._dataset_epoch = new.dataset_epoch
        position, workers = new.position, self._job.workers
        self.scheduler.new_pass(0 if position is None or not new.resumes else position.turn)
        self._progress = list(position.workers) if position else [Progress()] * workers
        for worker in self.pool.workers:
            self._tell_to_begin(worker, new.resumes)
        self._recorder.bytes_in_flight = sum(nbytes_of(t.result) for t in self.scheduler.early)
        self.refill(first=True)

    def refill(self, first: bool = False) -> None:
        """Fill the window. Only the consumer's thread may, since a sampler may draw."""
        scheduler, order = self.scheduler, self._pass.order
        while not order.has_ended and (scheduler.early or scheduler.has_room()):
            try:
                request = _with_message(order.pull())
            except Exception as error:
                if first:
                    raise
                failure = Answer(0, FAILURE, error, None, NO_TIME, 0.0)
                scheduler.add_done(Request(self._pass.epoch, -1, 0, None), failure)
                continue
            if scheduler.early and _is_same(scheduler.early[0].work, request):
                assert request is not None
                scheduler.adopt(request)
                continue
            if scheduler.early:
                self._recorder.bytes_in_flight -= sum(nbytes_of(t.result) for t in scheduler.early)
                scheduler.drop_early()
            if request is not None:
                scheduler.add(request)
        if order.has_ended and self._starts_early:
            self._start_next_pass()
        self.send()

    def send(self) -> None:
        while (ticket := self.scheduler.next_to_send()) is not None:
            assert ticket.worker is not None and ticket.work.message is not None
            self.pool.workers[ticket.worker].channel.post(ticket.work.message)

    def accept(self, answers: list[Answer]) -> None:
        for answer in answers:
            worker, nbytes = answer.worker, nbytes_of(answer)
            seconds = answer.timing[0] + answer.timing[1] + answer.hand_off
            self._silent_deaths[worker] = 0
            if self.scheduler.arrive(worker, answer, self._weight(answer), seconds).is_wanted:
                self._recorder.hold(nbytes)
                if answer.kind != END and (self._job.is_iterable or answer.snapshot):
                    self._progress[worker] = self._progress[worker].after_read(answer.snapshot)
        self.send()

    def deepen(self) -> None:
        """The batch that is due is late, so give the idle workers later ones."""
        scheduler = self.scheduler
        while not (self._pass.order.has_ended and self._guess is None):
            if not (scheduler.has_room() or scheduler.deepen()):
                return
            self.refill()

    def replace_dead(self) -> None:
        """Have another worker redo the work of each that died, or else raise `WorkerDied`."""
        while self.pool.dead:
            dead = self.pool.dead.pop()
            cause, queue = dead.cause_of_death(), self.scheduler.queues[dead.id]
            news = (
                f"DataLoader worker (pid {dead.process.pid}) exited unexpectedly "
                f"{self.activity_of(dead)}: {cause}."
            )
            last_words = "\n" + text if (text := dead.last_words(0)) else ""
            if self._job.seeding is None or not self._job.seeding.is_explicit:
                raise WorkerDied(f"{news} With seed=, the loader would replace it.{last_words}")
            if self._took_its_history_along(dead):
                raise WorkerDied(
                    f"{news} It cannot be replaced, since its copy of the dataset may remember "
                    "earlier epochs. Use a StatefulDataLoader and a dataset with state_dict, or "
                    f"workers that are not persistent.{last_words}"
                )
            if queue and queue[0].is_wanted and dead.activity[0] != IDLE:
                queue[0].work.deaths += 1
                if queue[0].work.deaths > 1:
                    raise WorkerDied(f"{news} That batch has now killed two workers.{last_words}")
            self._silent_deaths[dead.id] += 1
            if self._silent_deaths[dead.id] > _MOST_SILENT_DEATHS:
                raise WorkerDied(f"{news} Its replacements keep dying too.{last_words}")
            self.pool.replace(dead, self._job)
            self.scheduler.lose(dead.id)
            self._tell_to_begin(self.pool.workers[dead.id], resumes=True)
            self.send()
            self._recorder.replaced_workers += 1
            warn_caller(f"{news} pinproto replaced it, and nothing is lost.")

    def activity_of(self, worker: Worker) -> str:
        offset, queue = worker.activity[0], self.scheduler.queues[worker.id]
        if self._job.is_iterable and offset >= 0:
            return f"while reading sample {offset:,} of its stream"
        if offset == IDLE or not queue:
            return "while it was starting or idle"
        verb = {COLLATING: "collating", SENDING: "sending"}.get(offset, "reading")
        if self._job.is_iterable:
            return f"while {verb} a batch"
        indices = queue[0].work.indices
        if offset >= 0:
            return f"while reading sample {brief(list(indices)[offset])}"
        return f"while {verb} sample{'s' * self._job.batches} {brief(indices)}"

    def _took_its_history_along(self, dead: Worker) -> bool:
        job, progress = self._job, self._progress[dead.id]
        is_known = progress.snapshot or len(progress.reads) > 1 or is_hub_stream(job.dataset)
        return job.is_iterable and self._passes > 1 and not is_known

    def _weight(self, answer: Answer) -> int:
        """The bytes that this batch counts for in the window's bound."""
        parcel = answer.content if type(answer.content) is Parcel else None
        if self.pool.why_no_slots or (parcel and parcel.has_parts_by_torch):
            return MOST_BYTES  # it takes /dev/shm and descriptors, so no more may pile up
        if parcel and self.pool.locks_slots:
            return sum(slot.map.size for slot in parcel.slots.values()) or parcel.nbytes
        return nbytes_of(answer)

    def _start_next_pass(self) -> None:
        if not self._has_guessed:
            self._guess, self._has_guessed = self._pass.order.guess_next_pass(), True
        while self._guess is not None and self.scheduler.has_room():
            if (request := _with_message(self._guess.pull())) is None:
                self._guess = None
            else:
                self.scheduler.add(request, early=True)

    def _tell_to_begin(self, worker: Worker, resumes: bool) -> None:
        progress = self._progress[worker.id] if resumes else None
        # A replacement may start from the copy that the first workers had.
        dataset_epoch = self._dataset_epoch if resumes else self._pass.dataset_epoch
        begin = Begin(self._pass.epoch, self._pass.shared_seed, progress, dataset_epoch)
        worker.channel.post(Message(begin, is_plain=True))


def nbytes_of(answer: Answer | None) -> int:
    return answer.content.nbytes if answer is not None and type(answer.content) is Parcel else 0


def _with_message(request: Request | None) -> Request | None:
    """Pickle it at once, since a sampler may refill the list that it yielded."""
    if request is not None:
        indices = request.indices
        is_plain = SCALARS.issuperset(map(type, indices if type(indices) is list else (indices,)))
        request.message = Message((request.epoch, request.position, indices), is_plain=is_plain)
    return request


def _is_same(guess: Request, request: Request | None) -> bool:
    if request is None or request.message is None or guess.message is None:
        return False
    return guess.message.frame == request.message.frame and not guess.message.descriptors
