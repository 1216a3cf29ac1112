import threading
from concurrent.futures import wait

from gpu_mat._worker.threads import Threads


def test_threads_follow_the_jobs_at_once_and_not_the_jobs_so_far():
    started = []
    threads = Threads(lambda: started.append(threading.get_ident()))
    for _ in range(500):
        wait([threads.submit(int) for _ in range(8)])
    assert len(started) < 64


def test_no_job_waits_for_another():
    threads, barrier = Threads(lambda: None), threading.Barrier(50, timeout=60)
    jobs = [threads.submit(barrier.wait) for _ in range(50)]
    assert sorted(job.result() for job in jobs) == list(range(50))
