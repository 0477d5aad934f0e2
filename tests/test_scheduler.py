"""The scheduler, against a model of its workers. No process runs here."""

import heapq
import random

import pytest

from pinproto._loader.scheduler import MOST_BYTES, MOST_PER_WORKER, Policy, Scheduler


def simulate(policy, seconds, nbytes=1000, deaths=()):
    """The order of delivery, who made each batch, the total time and the deepest window."""
    scheduler, todo = Scheduler(policy), list(reversed(range(len(seconds))))
    now, running, delivered, makers, deepest, deaths = 0.0, [], [], {}, 0, set(deaths)
    while todo or scheduler.open:
        while todo and (scheduler.has_room() or (not scheduler.due() and scheduler.deepen())):
            scheduler.add(todo.pop())
            while scheduler.next_to_send():
                pass
        while scheduler.next_to_send():
            pass
        deepest = max(deepest, len(scheduler.open))
        for worker, queue in enumerate(scheduler.queues):
            if queue and worker not in [busy for _, busy in running]:
                heapq.heappush(running, (now + seconds[queue[0].work], worker))
        if ticket := scheduler.due():
            delivered.append(ticket.result)
            scheduler.take(was_late=True)
            continue
        now, worker = heapq.heappop(running)
        if (work := scheduler.queues[worker][0].work) in deaths:
            deaths.remove(work)
            scheduler.lose(worker)
        else:
            makers[work] = worker
            scheduler.arrive(worker, work, nbytes, seconds[work])
    return delivered, makers, now, deepest


@pytest.mark.parametrize("number", range(200))
def test_every_batch_is_delivered_once_within_the_bounds(number):
    chance = random.Random(number)
    flags = (chance.random() < 0.5 for _ in range(3))
    policy = Policy(chance.randint(1, 8), chance.randint(1, 3), *flags)
    seconds = [chance.choice([1e-5, 0.01, 0.01, 2.0]) for _ in range(chance.randint(0, 150))]
    nbytes, everything = chance.choice([10, 30 << 20, 1 << 30]), list(range(len(seconds)))
    deaths = chance.sample(everything, min(3, len(seconds)))
    delivered, makers, _, deepest = simulate(policy, seconds, nbytes, deaths)
    assert (delivered if policy.in_order else sorted(delivered)) == everything
    if policy.in_order and not policy.any_worker:
        assert all(worker == work % policy.workers for work, worker in makers.items())
    most = min(MOST_BYTES // nbytes, MOST_PER_WORKER * policy.workers) * policy.may_deepen
    assert deepest <= max(policy.workers * policy.prefetch_factor, most)


def test_slow_samples_do_not_idle_the_other_workers():
    chance = random.Random(0)
    seconds = [sum(0.3 if chance.random() < 0.01 else 0.001 for _ in range(8)) for _ in range(400)]
    torchs = simulate(Policy(8, 2, True, any_worker=False, may_deepen=False), seconds)[2]
    ours = simulate(Policy(8, 2, True, any_worker=True, may_deepen=True), seconds)[2]
    assert ours < torchs / 2.3 and ours < 1.4 * sum(seconds) / 8


def test_the_window_shrinks_again_while_batches_are_on_time():
    scheduler = Scheduler(Policy(2, 2, True, any_worker=True, may_deepen=True))

    def make(work):
        scheduler.add(work)
        scheduler.arrive(scheduler.next_to_send().worker, work, 10, 0.01)

    make(0)
    while scheduler.has_room() or scheduler.deepen():
        make(0)
    assert scheduler.window == 2 * MOST_PER_WORKER
    for _ in range(1000):
        assert scheduler.due()
        scheduler.take(was_late=False)
        make(0)
    assert scheduler.window == 4


def test_an_answer_from_an_abandoned_pass_is_never_delivered():
    scheduler = Scheduler(Policy(1, 2, True, any_worker=False, may_deepen=False))
    for work in "old", "new":
        scheduler.new_pass()
        scheduler.add(work)
        scheduler.next_to_send()
    scheduler.arrive(0, "old", 0, 0.0)
    assert scheduler.due() is None
    scheduler.arrive(0, "new", 0, 0.0)
    assert scheduler.due().result == "new"
