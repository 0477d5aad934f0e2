"""What `iter(loader)` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from .passes import Runner

if TYPE_CHECKING:
    from .loader import DataLoader


class Owner:
    """Closes a runner when the last iterator over it goes. No thread of ours refers to this."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def __del__(self) -> None:
        self.runner.close()


class LoaderIterator(Iterator[Any]):
    """The names with an underscore are those of torch's iterator, which training code uses."""

    def __init__(self, owner: Owner, index_sampler: object) -> None:
        self._owner, self._runner, self._index_sampler = owner, owner.runner, index_sampler

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._runner.next()

    def __len__(self) -> int:
        return len(cast(Sized, self._index_sampler))

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def close(self) -> None:
        """End this pass and stop the workers. Dropping the iterator does so too."""
        self._runner.close()

    _shutdown_workers = close

    @property
    def _workers(self) -> list[BaseProcess]:
        return self._runner.processes

    @property
    def _dataset(self) -> Any:
        return self._runner.job.dataset

    @property
    def _num_yielded(self) -> int:
        return self._runner.delivered

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Start the next pass."""
        vars(self).update(vars(loader._start_pass(self._owner)))

    def _may_read_ahead(self) -> bool:
        return self._runner.may_change_thread
