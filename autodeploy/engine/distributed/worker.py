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
from autodeploy.engine.distributed.placement import Join, Placement
from autodeploy.errors import AutoDeployError
from autodeploy.runtime.devices import running_on

_BEAT_SECONDS = 0.25
_SILENCE = timedelta(seconds=30)  # a dead process shows at once; this is for a frozen one, or a lost machine
_IDLE = timedelta(days=3650)  # between two calls
_GRACE_SECONDS = 1.0  # a rank's end makes the others fail too, and the first cause should be the one that is reported


def main(parent: Parent) -> None:
    join = parent.inbox.get()
    assert isinstance(join, Join)
    placement, listener = join
    if placement.rank != 0:
        logging.getLogger("autodeploy").setLevel(logging.ERROR)  # rank 0 gives the same notices
    try:
        with running_on(torch.device(placement.device)):
            _join(placement, socket.socket(fileno=listener))
            calls, beats = (dist.new_group(backend="gloo", timeout=timeout) for timeout in (_IDLE, _SILENCE))
            threading.Thread(target=_beat, args=(parent, placement, beats), daemon=True).start()
            _serve(parent, placement, calls)
    except Exception as error:
        _fail(parent, placement, error)


def _join(placement: Placement, listener: socket.socket) -> None:
    store: dist.Store
    with listener:
        if placement.by_torchrun:
            store = next(dist.rendezvous("env://"))[0]
        else:
            (host, port) = listener.getsockname()
            own = listener.detach() if placement.rank == 0 else None
            store = dist.TCPStore(host, port, is_master=placement.rank == 0, master_listen_fd=own)
    store = dist.PrefixStore(f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    device = torch.device(placement.device) if placement.backend == "nccl" else None
    dist.init_process_group(
        placement.backend, store=store, rank=placement.rank, world_size=placement.world_size, device_id=device
    )


def _serve(parent: Parent, placement: Placement, calls: dist.ProcessGroup) -> NoReturn:
    from autodeploy.engine.distributed.shard import Shard  # slow, so only once the ranks watch each other

    shard = Shard(placement, calls)
    replies = SimpleQueue[tuple[int, Any]]()
    threading.Thread(target=_reply, args=(parent, placement, replies), daemon=True).start()
    while True:
        received: list[Any] = [parent.inbox.get() if placement.rank == 0 else None]
        dist.broadcast_object_list(received, 0, calls)
        [call] = received
        result = call.run(shard)
        if result is not None and placement.rank == 0:
            replies.put((call.ticket, result))


def _reply(parent: Parent, placement: Placement, replies: SimpleQueue[tuple[int, Any]]) -> NoReturn:
    """A result that is a function waits for the device. It does so here, while the next step is launched."""
    try:
        while True:
            ticket, result = replies.get()
            parent.send(Reply(ticket, result() if callable(result) else result))
    except Exception as error:
        _fail(parent, placement, error)


def _beat(parent: Parent, placement: Placement, group: dist.ProcessGroup) -> NoReturn:
    """Notice a lost rank, whatever this one's main thread waits for, and agree on when to end."""
    closing = threading.Event()

    def tell_the_others() -> None:
        closing.set()
        time.sleep(2 * _GRACE_SECONDS)

    if placement.rank == 0:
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
        lost = f"Rank {placement.rank} has lost another rank, whose own log may say why. Start the model again."
        _fail(parent, placement, AutoDeployError(lost))


def _fail(parent: Parent, placement: Placement, error: Exception) -> NoReturn:
    if not isinstance(error, AutoDeployError):
        time.sleep(_GRACE_SECONDS)
        traceback.print_exception(error)
        error = AutoDeployError(f"Rank {placement.rank} failed with {type(error).__name__}: {error}")
    parent.send(Failed(error))
    os._exit(1)  # an orderly exit would wait for collectives that never finish
