"""Where a tensor is. Its data stays in host memory, and its storage carries a tag."""

from dataclasses import dataclass, field

import torch

from .streams import Misuse, current_stream, gpu, is_finished

CPU = torch.device("cpu")


@dataclass
class Allocation:
    device: torch.device
    made: tuple  # the marks of the operations that made it, and last wrote it
    written: tuple
    recorded: set = field(default_factory=set)


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None) if tensor.layout == torch.strided else None


def device_of(tensor):
    return allocation.device if (allocation := allocation_of(tensor)) else CPU


def place(tensor, device, mark=None):
    """Put a new tensor on `device`. A view is there already."""
    if device != CPU and tensor.layout == torch.strided and not allocation_of(tensor):
        mark = mark or current_stream(device).enqueue()
        tensor.untyped_storage().allocation = Allocation(device, mark, mark)
    return tensor


def record_stream(tensor, stream):
    if not (allocation := allocation_of(tensor)):
        raise Misuse("record_stream needs a device tensor")
    allocation.recorded.add(stream)


def pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def check_use(tensor, operation):
    """Raise unless a kernel on the current stream may use this device tensor."""
    allocation = allocation_of(tensor)
    stream = current_stream(allocation.device)
    if not tensor.numel():
        return
    if not stream.follows(allocation.written):
        raise Misuse(f"{operation} reads a tensor that another stream may still be writing: wait_event is missing")
    # A tensor that the host has waited for is taken to be long-lived, as weights are.
    if stream is not allocation.made[0] and stream not in allocation.recorded and not is_finished(allocation.made):
        raise Misuse(f"{operation} uses a tensor of another stream without record_stream")


class Upload:
    """A copy from pinned memory. Once the buffer is freed it is safe: torch holds it back until the copy ends."""

    def __init__(self, source, mark):
        # Not a weak reference: torch 2.4 lets one revive a storage that another thread is freeing.
        self._storage, self._mark = source.untyped_storage(), mark
        self._before = self._content().clone()

    def is_pending(self):
        return torch._C._storage_Use_Count(self._storage._cdata) > 1 and not is_finished(self._mark)

    def require_unchanged(self):
        if not torch.equal(self._content(), self._before):
            gpu.uploads.remove(self)
            raise Misuse("a pinned buffer was reused before the event of the copy from it")

    def _content(self):
        with torch._C.DisableTorchFunction():
            return torch.empty(0, dtype=torch.uint8).set_(self._storage)


def copy(source, device, non_blocking):
    """Account for a copy of `source` to another device, and return its mark."""
    is_upload = device_of(source) == CPU
    stream = current_stream(device if is_upload else device_of(source))
    mark = stream.enqueue(source.numel() * source.element_size() / gpu.bus_bytes_per_second)
    if not source.numel():
        return mark
    if is_upload and non_blocking and is_pinned(source):
        gpu.uploads = [upload for upload in gpu.uploads if upload.is_pending()]
        for upload in list(gpu.uploads):
            upload.require_unchanged()
        gpu.uploads.append(Upload(source, mark))
    else:
        stream.synchronize("a copy from pageable memory" if is_upload else "a copy to the host")
    return mark
