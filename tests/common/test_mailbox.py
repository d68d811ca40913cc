import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphshard.common.mailbox import Mailbox


@pytest.mark.timeout(30)
def test_a_timeout_that_runs_out_inside_the_call_still_ends_it():
    for nanoseconds in range(0, 20_000, 5):
        with pytest.raises(queue.Empty):
            Mailbox().get(timeout=nanoseconds * 1e-9)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("timeout", [None, 60])
def test_waiting_readers_get_every_item_once_and_in_order(timeout):
    mailbox = Mailbox()
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(lambda: [mailbox.get(timeout) for _ in range(2000)]) for _ in range(3)]
        for item in range(6000):
            mailbox.put(item)
        shares = [reader.result() for reader in readers]
    assert all(share == sorted(share) for share in shares)
    assert sorted(item for share in shares for item in share) == list(range(6000))
    assert len(mailbox) == 0
