"""Run requests on an engine in this process. engine_client.py does the same for one in another."""

from collections.abc import Generator, Iterable
from itertools import islice

from autodeploy.engine.engine import Engine
from autodeploy.engine.request import OpenRequests, Request


def run_requests(
    engine: Engine, requests: Iterable[Request], concurrency: int | None = None
) -> Generator[Request, None, None]:
    """Run at most `concurrency` at once, and yield a request each time that it changes. Closing aborts the rest."""
    queued = iter(requests)
    running: set[Request] = set()
    open_requests = OpenRequests(engine.abort)
    try:
        while True:
            for request in islice(queued, concurrency and concurrency - len(running)):
                running.add(request)
                open_requests.add(request)
                for completion in request.completions:
                    engine.add(completion.sequence, completion.matcher)
            if not running:
                return
            for request in open_requests.apply(engine.step()):
                if request.has_unread_scores:
                    request.read_scores()
                if request.output.finished:
                    running.remove(request)
                yield request
    finally:
        for request in running:
            open_requests.abort(request)
