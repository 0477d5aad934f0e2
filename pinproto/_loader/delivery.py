"""What happens to a batch between its arrival and the user: opening, pinning, moving."""

from __future__ import annotations

from typing import Any

import torch

from .._pipeline.stages import Ready, Stage, Staged
from .._pipeline.uploader import Upload, Uploader
from .._transport.locking import PageLocker
from .._transport.reader import Parcel
from .._transport.slots import FOR_LOCKING, ON_DEMAND


class Delivery:
    """Applies `stage`, if there is one. With a `gpu`, that is worth doing in the background."""

    sizing = ON_DEMAND
    name = "pin"

    def __init__(self, stage: Stage | None, gpu: torch.device | None = None) -> None:
        self._stage, self.gpu = stage, gpu

    @property
    def changes_batches(self) -> bool:
        return self._stage is not None

    def start(self, content: Any) -> Staged:
        """For what a worker sent."""
        return self.start_local(opened(content))

    def start_local(self, batch: Any) -> Staged:
        """For a batch that was made in this process, and is finished before the next is made."""
        return Ready(batch) if self._stage is None else self._stage.start(batch)

    def close(self) -> None:
        pass


class Moving(Delivery):
    name = "move"


class Uploading(Delivery):
    """Uploads straight from the slots where it can, so that the worker's is the only host copy."""

    name = "upload"

    def __init__(self, uploader: Uploader, pin: Stage | None) -> None:
        """`pin` is the user's own way to pin, which must see the batch first."""
        super().__init__(uploader, uploader.gpu)
        self._uploader, self._pin = uploader, pin
        self._locker = PageLocker(uploader.gpu)
        self._from_slots = pin is None
        self.sizing = FOR_LOCKING if self._from_slots else ON_DEMAND
        self._in_flight: tuple[torch.cuda.Event, Parcel] | None = None

    def start(self, content: Any) -> Staged:
        if (
            self._from_slots
            and type(content) is Parcel
            and content.is_all_in_slots
            and content.slots
            and self._locker.lock(content.slots.values())
        ):
            upload = self._uploader.start_in_place(*content.borrow())
            if upload is not None:
                self._settle()  # after the next copy is queued, so that the link never idles
                self._in_flight = upload.event, content
                return _FromSlots(upload, content)
            self._from_slots = False  # an object's own `to` starts copies that we cannot see
        self._settle()
        self._locker.unlock_unused()
        if self._pin is not None:
            return self.start_local(opened(content))
        return self._uploader.start_owned(opened(content))

    def start_local(self, batch: Any) -> Staged:
        return self._uploader.start_now(
            batch if self._pin is None else self._pin.start(batch).finish()
        )

    def close(self) -> None:
        self._settle()
        self._locker.unlock_unused()

    def _settle(self) -> None:
        """Wait for the last copy from slots, and let go of them."""
        if self._in_flight is not None:
            self._in_flight[0].synchronize()
            self._in_flight = None


class _FromSlots:
    def __init__(self, upload: Upload, parcel: Parcel) -> None:
        self._upload, self._parcel = upload, parcel

    def finish(self) -> Any:
        batch = self._upload.finish()
        self._parcel.detach_survivors()
        del self._parcel
        return batch


def opened(content: Any) -> Any:
    return content.open() if type(content) is Parcel else content
