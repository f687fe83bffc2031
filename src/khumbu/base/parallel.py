"""Order-preserving parallel maps over worker processes, and prefetching in a background thread."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain, islice
from multiprocessing.process import BaseProcess
from typing import TypeVar

from khumbu.base.cores import get_core_count, get_thread_count

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_MAX_WORKERS = 16
_MAX_PENDING_ITEMS_PER_WORKER = 3


def map_in_processes(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> Iterator[tuple[ItemT, ResultT]]:
    """Yield `(item, function(item))` in input order, computed in a process pool. `items` is consumed lazily.

    Each call should take at least several milliseconds, to amortize the inter-process communication.
    """
    remaining_items = iter(items)
    worker_count = min(get_thread_count(), _MAX_WORKERS)
    first_items = list(islice(remaining_items, 2))
    all_items = chain(first_items, remaining_items)
    if len(first_items) < 2 or worker_count == 1:
        for item in all_items:
            yield item, function(item)
        return
    pending_tasks: deque[tuple[ItemT, Future[ResultT]]] = deque()
    # Unlike spawn, fork needs no `__main__` guard in the caller's script and does not repeat the imports.
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker)
    try:
        for item in all_items:
            pending_tasks.append((item, pool.submit(function, item)))
            if len(pending_tasks) > _MAX_PENDING_ITEMS_PER_WORKER * worker_count:
                oldest_item, future = pending_tasks.popleft()
                yield oldest_item, future.result()
        for item, future in pending_tasks:
            yield item, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_items(items: Iterable[ItemT]) -> Iterator[ItemT]:
    """Yield each item while a background thread produces the next one. `items` must not contain None."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        item = next(iterator, None)
        while item is not None:
            next_item_future = pool.submit(next, iterator, None)
            yield item
            item = next_item_future.result()


def map_in_fresh_processes(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> Iterator[ResultT]:
    """Yield `function(item)` in input order, with each call in a newly forked process."""
    worker_count = min(get_core_count(), _MAX_WORKERS)
    with multiprocessing.get_context("fork").Pool(worker_count, _initialize_worker, maxtasksperchild=1) as pool:
        yield from pool.imap(function, items)


def _initialize_worker() -> None:
    """Make a worker ignore SIGINT, which the parent process handles, and exit when the parent terminates."""

    def exit_with_parent(parent_process: BaseProcess) -> None:
        parent_process.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()
