"""A rank's process. Rank 0 gets each call from ranks.py and broadcasts it, and all ranks run it."""

import logging
import os
import socket
import threading
import time
import traceback
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from autodeploy.engine.child import Failed, Parent, Reply
from autodeploy.engine.distributed.seats import Join, Seat
from autodeploy.errors import AutoDeployError
from autodeploy.runtime.devices import running_on

_BEAT_SECONDS = 0.25
_SILENCE = timedelta(seconds=30)  # a dead process shows at once; this is for a frozen one, or a lost machine
_IDLE = timedelta(days=3650)  # between two calls
_GRACE_SECONDS = 1.0  # a rank's end makes the others fail too, and the first cause should be the one that is reported


def main(parent: Parent) -> None:
    join = parent.inbox.get()
    assert isinstance(join, Join)
    seat, listener = join
    if seat.rank:
        logging.getLogger("autodeploy").setLevel(logging.ERROR)  # rank 0 gives the same notices
    try:
        with running_on(torch.device(seat.device)):
            _join(seat, socket.socket(fileno=listener))
            calls, beats = (dist.new_group(backend="gloo", timeout=timeout) for timeout in (_IDLE, _SILENCE))
            threading.Thread(target=_beat, args=(parent, seat, beats), daemon=True).start()
            _serve(parent, seat, calls)
    except Exception as error:
        _fail(parent, seat, error)


def _join(seat: Seat, listener: socket.socket) -> None:
    store: dist.Store
    with listener:
        if seat.by_torchrun:
            store = next(dist.rendezvous("env://"))[0]
        else:
            (host, port) = listener.getsockname()
            own = None if seat.rank else listener.detach()
            store = dist.TCPStore(host, port, is_master=not seat.rank, master_listen_fd=own)
    store = dist.PrefixStore(f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    device = torch.device(seat.device) if seat.backend == "nccl" else None
    dist.init_process_group(seat.backend, store=store, rank=seat.rank, world_size=seat.world_size, device_id=device)


def _serve(parent: Parent, seat: Seat, calls: dist.ProcessGroup) -> NoReturn:
    from autodeploy.engine.distributed.shard import Shard  # slow, so only once the ranks watch each other

    shard = Shard(seat, calls)
    replies = SimpleQueue[tuple[int, Any]]()
    threading.Thread(target=_reply, args=(parent, seat, replies), daemon=True).start()
    while True:
        received: list[Any] = [None if seat.rank else parent.inbox.get()]
        dist.broadcast_object_list(received, 0, calls)
        [call] = received
        result = call.run(shard)
        if result is not None and not seat.rank:
            replies.put((call.ticket, result))


def _reply(parent: Parent, seat: Seat, replies: SimpleQueue[tuple[int, Any]]) -> NoReturn:
    """A result that is a function waits for the device. It does so here, while the next step is launched."""
    try:
        while True:
            ticket, result = replies.get()
            parent.send(Reply(ticket, result() if callable(result) else result))
    except Exception as error:
        _fail(parent, seat, error)


def _beat(parent: Parent, seat: Seat, group: dist.ProcessGroup) -> NoReturn:
    """Notice a lost rank, whatever this one's main thread waits for, and agree on when to end."""
    closing = threading.Event()

    def tell_the_others() -> None:
        closing.set()
        time.sleep(2 * _GRACE_SECONDS)

    if not seat.rank:
        parent.before_exit = tell_the_others
    try:
        while True:
            dist.all_reduce(ending := torch.tensor(int(closing.is_set())), group=group)
            if ending:
                time.sleep(_BEAT_SECONDS)  # until all have heard
                os._exit(0)
            closing.wait(_BEAT_SECONDS)
    except RuntimeError:
        time.sleep(_GRACE_SECONDS / 2)
        lost = f"Rank {seat.rank} has lost another rank, whose own log may say why. Start the model again."
        _fail(parent, seat, AutoDeployError(lost))


def _fail(parent: Parent, seat: Seat, error: Exception) -> NoReturn:
    if not isinstance(error, AutoDeployError):
        time.sleep(_GRACE_SECONDS)
        traceback.print_exception(error)
        error = AutoDeployError(f"Rank {seat.rank} failed with {type(error).__name__}: {error}")
    parent.send(Failed(error))
    os._exit(1)  # an orderly exit would wait for collectives that never finish
