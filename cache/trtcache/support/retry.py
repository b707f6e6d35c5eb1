"""Trying again, with pauses that grow."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Backoff:
    """Pauses in seconds that double from `first` up to `longest`."""

    first: float
    longest: float

    def pause(self, failures: int) -> float:
        """The pause after this many failures. It is partly random, so that many callers do not return at once."""
        return random.uniform(0.5, 1) * min(self.first * 2.0 ** min(failures - 1, 32), self.longest)

    def attempts(self, seconds: float = math.inf) -> Iterator[int]:
        """Yield 1, 2, 3 and so on, with a pause before each but the first, until `seconds` have passed."""
        deadline, number = time.monotonic() + seconds, 1
        yield number
        while time.monotonic() < deadline:
            time.sleep(self.pause(number))
            yield (number := number + 1)


def retry(
    work: Callable[[], _Result], should_retry: Callable[[Exception], bool], backoff: Backoff, seconds: float = math.inf
) -> _Result:
    """Call `work` until it returns. Its error is raised if `should_retry` says no, or when the time is up."""
    for _ in backoff.attempts(seconds):
        try:
            return work()
        except Exception as error:
            if not should_retry(error):
                raise
            last = error
    raise last
