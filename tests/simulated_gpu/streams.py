"""Streams and events. Work runs at once, but each stream keeps track of what a real one would be sure to follow."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import torch


class Misuse(RuntimeError):
    """Something that fails on a real GPU, or gives wrong values there."""


class Machine:
    """The state of one simulation."""

    def __init__(self):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.streams, self.default_streams = [], {}
        self.finished = {}  # for each stream: how many of its operations the host has waited for
        self.uploads = []  # copies from pinned memory that may not have ended
        self.waits, self.waits_are_errors = Counter(), False
        self.host_collectives = 0
        self.free_bytes, self.bus_bytes_per_second = 1 << 30, 1e10
        self.generator = torch.Generator()


gpu = Machine()


def current_device():
    return torch.device("cuda", getattr(gpu.thread, "index", 0))  # as in CUDA, each thread starts on device 0


def resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return current_device() if device == torch.device("cuda") else device


def set_device(device):
    gpu.thread.index = resolved(device).index


def current_stream(device=None):
    device, chosen = resolved(device), getattr(gpu.thread, "stream", None)
    if chosen and chosen.device == device:
        return chosen
    with gpu.lock:
        if device not in gpu.default_streams:
            gpu.default_streams[device] = Stream(device)
        return gpu.default_streams[device]


@contextmanager
def using(stream):
    before, gpu.thread.stream = getattr(gpu.thread, "stream", None), stream
    try:
        yield
    finally:
        gpu.thread.stream = before


def _merge(into, counts):
    for stream, count in counts.items():
        into[stream] = max(into.get(stream, 0), count)


def is_finished(mark):
    stream, count = mark
    return gpu.finished.get(stream, 0) >= count


def host_waits(why, counts):
    """The host stops until each stream has done its count of operations."""
    with gpu.lock:
        gpu.waits[threading.current_thread().name, why] += 1
        if gpu.waits_are_errors:
            raise Misuse(f"{why} makes the host wait: a synchronizing CUDA operation")
        for upload in gpu.uploads:
            upload.require_unchanged()
        _merge(gpu.finished, counts)
        gpu.uploads = [upload for upload in gpu.uploads if upload.is_pending()]


def synchronize(device=None):
    with gpu.lock:
        host_waits("synchronize", {stream: stream.after[stream] for stream in gpu.streams})


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = resolved(device)
        self.after = {self: 0}  # for each stream: how many of its operations come before this one's next
        self._busy_until = 0.0
        gpu.streams.append(self)

    def clock(self):
        """When all that is queued would end. Only copies take longer here than on the host."""
        return max(self._busy_until, time.perf_counter())

    def enqueue(self, seconds=0.0):
        """Count one operation, and return its mark."""
        self.after[self] += 1
        self._busy_until = self.clock() + seconds
        return self, self.after[self]

    def follows(self, mark):
        return self.after.get(mark[0], 0) >= mark[1] or is_finished(mark)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        with gpu.lock:
            _merge(self.after, event.after)
            self._busy_until = max(self._busy_until, event.at)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self, why="Stream.synchronize"):
        host_waits(why, self.after)


class Event:
    def __init__(self, enable_timing=False):
        self.is_timed, self.device, self.after, self.at = enable_timing, None, {}, 0.0

    def record(self, stream=None):
        stream = stream or current_stream()
        with gpu.lock:
            self.device, self.after, self.at = stream.device, dict(stream.after), stream.clock()

    def synchronize(self):
        host_waits("Event.synchronize", self.after)

    def elapsed_time(self, end):
        if not (self.is_timed and end.is_timed and all(map(is_finished, [*self.after.items(), *end.after.items()]))):
            raise Misuse("elapsed_time needs two events that are timed, and have been waited for")
        return 1000 * (end.at - self.at)
