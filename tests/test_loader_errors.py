"""An epoch is whole or raises, and the error says which sample."""

import ctypes
import dataclasses
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch.utils import data

import pinproto

from .support import GPU, Generated, eventually


class Particular(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"cannot read {path}")
        self.code, self.lock = code, threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    path: str


def failing_at_5(error):
    def make(index):
        if index == 5:
            raise error
        return index

    return Generated(8, make)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.jpg"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        Particular("a.jpg", code=7),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_and_names_its_sample(error, workers):
    batches = iter(pinproto.DataLoader(failing_at_5(error), 2, num_workers=workers))
    next(batches), next(batches)
    with pytest.raises(type(error)) as caught:
        next(batches)
    assert type(caught.value) is type(error) and str(caught.value) == str(error)
    assert getattr(caught.value, "code", 7) == 7
    assert "while reading sample 5" in caught.value.__notes__
    assert not workers or "in make" in caught.value.__notes__[-1]
    assert next(batches).tolist() == [6, 7]


def test_an_exception_of_a_local_class_arrives_as_its_base():
    class Local(ValueError):
        pass

    with pytest.raises(ValueError, match="Local: odd"):
        list(pinproto.DataLoader(failing_at_5(Local("odd")), num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="while reading sample 5"):
        list(pinproto.DataLoader(failing_at_5(StopIteration()), num_workers=workers))
    with pytest.raises(RuntimeError, match=r"while collating samples \[0\]"):
        list(pinproto.DataLoader([1], num_workers=workers, collate_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_names_the_place_of_its_error(workers):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return (1 // (5 - n) for n in range(9))

    with pytest.raises(ZeroDivisionError, match="sample 5 of the stream"):
        list(pinproto.DataLoader(Stream(), 2, num_workers=workers))


def test_a_samplers_error_arrives_after_the_batches_before_it():
    batches = iter(
        pinproto.DataLoader(range(9), sampler=(n + 0 // (5 - n) for n in range(9)), num_workers=1)
    )
    assert [int(next(batches)) for _ in range(5)] == list(range(5))
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_a_worker_that_failed_to_start_fails_each_of_its_batches():
    loader = pinproto.DataLoader(range(4), num_workers=2, worker_init_fn=lambda worker: 1 / worker)
    batches = iter(loader)
    for index in 1, 3:
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert next(batches) == index


def test_a_dataset_that_cannot_be_pickled_says_why_it_had_to_be():
    loader = pinproto.DataLoader([lambda: 0], num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(Exception, match="while pickling the dataset"):
        iter(loader)


@pytest.mark.parametrize("device", [None, GPU])
def test_a_timeout_shows_the_stuck_workers_stack_and_loses_nothing(device):
    go = multiprocessing.Event()

    def read_from_slow_storage(index):
        return index != 3 or go.wait()

    dataset = Generated(4, read_from_slow_storage)
    batches = iter(pinproto.DataLoader(dataset, 2, num_workers=2, timeout=1.5, device=device))
    next(batches)
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*sample 3.*in read_from_slow_storage"):
        next(batches)
    go.set()
    assert len(list(batches)) == 1


DEATHS = {
    "signal SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    r"(?s:signal SIGSEGV.*in <lambda>)": lambda: ctypes.string_at(0),
    "exit code 3": lambda: os._exit(3),
    "exit code 0": sys.exit,
}


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("cause", DEATHS)
def test_a_dead_worker_names_its_signal_and_its_sample(cause, device):
    dataset = Generated(99, lambda index: DEATHS[cause]() if index == 13 else index)
    batches = iter(pinproto.DataLoader(dataset, 4, num_workers=2, device=device))
    with pytest.raises(RuntimeError, match=f"while reading sample 13: .*{cause}"):
        list(batches)
    with pytest.raises(RuntimeError, match="sample 13"):  # and it never looks like the end
        next(batches)
    assert not any(worker.is_alive() for worker in batches._workers)


def test_a_dead_worker_is_noticed_though_its_own_child_lives():
    def die(_):
        if ctypes.CDLL(None).fork():  # from C, so that the child keeps the socket
            os._exit(1)
        os.read(reader, 1)
        os._exit(0)

    reader, writer = os.pipe()
    with pytest.raises(RuntimeError, match="exit code 1"):
        list(pinproto.DataLoader(Generated(1, die), num_workers=1))
    os.write(writer, b"!"), os.close(writer), os.close(reader)


def test_persistent_workers_start_afresh_after_one_died():
    loader = pinproto.DataLoader(range(999), num_workers=1, persistent_workers=True)
    (batches := iter(loader))._workers[0].kill()
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(batches)
    assert len(list(loader)) == 999


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupt_at_any_line_loses_no_batch_silently(workers, device):
    def interrupt(frame, event, _):
        if "pinproto/_loader/" not in frame.f_code.co_filename:
            return None
        if event == "line":
            may_raise = runner._is_midway or frame.f_code.co_name in ("wait", "_wait", "_take_over")
            if may_raise and next(lines) == 0:
                raise Interrupt
        return interrupt

    dataset = Generated(6, lambda index: torch.full((70_000,), index))
    options = {"num_workers": workers, "persistent_workers": bool(workers), "device": device}
    loader, outcomes = pinproto.DataLoader(dataset, **options), set()
    for line in range(0, 200, 5):
        batches, got, lines = iter(loader), [], itertools.count(-line)
        runner = batches._runner
        while True:
            sys.settrace(interrupt)
            try:
                batch = next(batches)
            except Interrupt:
                continue
            except (StopIteration, RuntimeError) as error:
                assert got == list(range(6 if type(error) is StopIteration else len(got)))
                outcomes.add(type(error))
                break
            finally:
                sys.settrace(None)
            got.append(int(batch[0, 0]))
    assert RuntimeError in outcomes


def test_ctrl_c_while_waiting_spares_the_workers_and_the_pass():
    go = multiprocessing.Event()
    batches = iter(
        pinproto.DataLoader(Generated(4, lambda n: (n < 1 or go.wait()) * n), num_workers=1)
    )
    next(batches)

    def press():
        time.sleep(0.3)
        os.kill(batches._workers[0].pid, signal.SIGINT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press).start()
        next(batches)
    signal.signal(signal.SIGINT, handler)
    go.set()
    assert torch.cat(list(batches)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("device", [None, GPU])
def test_another_thread_may_close_an_iterator(device):
    dataset = Generated(10**6, lambda index: time.sleep(0.05) or index)
    batches = iter(pinproto.DataLoader(dataset, num_workers=2, device=device))
    threading.Timer(0.3, batches.close).start()
    got = [int(batch) for batch in batches]
    assert got == list(range(len(got)))
    assert eventually(lambda: not any(worker.is_alive() for worker in batches._workers))


def test_a_frozen_exception_keeps_its_type():
    try:
        list(pinproto.DataLoader(failing_at_5(Frozen("a.jpg")), num_workers=1))
    except Frozen as error:
        caught = error.path, error.__notes__[0]
    assert caught == ("a.jpg", "while reading sample 5")
