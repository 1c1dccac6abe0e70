from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def mixers_as_ops(model: Any) -> Iterator[None]:
    yield
