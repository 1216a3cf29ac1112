import ctypes
import threading
from concurrent.futures import wait

import pytest

from gpu_mat._worker.threads import Threads


def test_threads_follow_the_jobs_at_once_and_not_the_jobs_so_far():
    started = []
    threads = Threads(lambda: started.append(threading.get_ident()), 8)
    for _ in range(500):
        wait([threads.submit(int) for _ in range(8)])
    assert len(started) < 64


def test_no_job_waits_for_another():
    threads, barrier = Threads(lambda: None, 50), threading.Barrier(50, timeout=60)
    jobs = [threads.submit(barrier.wait) for _ in range(50)]
    assert sorted(job.result() for job in jobs) == list(range(50))


def test_the_kernel_has_a_list_for_each_thread_that_may_sleep():
    Threads(lambda: None, 10_000)
    futex_hash, get_slots = 78, 2
    slots = ctypes.CDLL(None).prctl(futex_hash, *map(ctypes.c_ulong, (get_slots, 0, 0, 0)))
    if slots < 0:
        pytest.skip("needs Linux 6.17")
    assert slots == 16_384
