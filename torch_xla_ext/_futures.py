"""Futures whose threads never keep the process from exiting."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def resolve(future: "Future[Any]", task: Callable[[], Any]) -> None:
    try:
        result = task()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(task: Callable[[], Any]) -> "Future[Any]":
    """Run a blocking call on a daemon thread, so that the caller can keep a deadline."""
    future: Future[Any] = Future()
    threading.Thread(target=resolve, args=(future, task), name="xlax-wait", daemon=True).start()
    return future


def arrives(future: "Future[Any]", seconds: float) -> bool:
    """Whether the future is done, well or not, within this time."""
    with contextlib.suppress(TimeoutError):
        future.exception(seconds)
    return future.done()
