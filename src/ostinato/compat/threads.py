"""Helper threads. A `ThreadPoolExecutor` refuses work once the main thread has ended, though others may run on."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any


class FreshThreads(Executor):
    """A new thread for each job, of which at most `count` work at once."""

    def __init__(self, count: int = 1) -> None:
        self.room = threading.Semaphore(count)
        self.threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> None:
            with self.room:
                try:
                    future.set_result(function(*arguments, **options))
                except BaseException as error:
                    future.set_exception(error)

        (thread := threading.Thread(target=work, name="ostinato")).start()
        self.threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self.threads:
            thread.join()
