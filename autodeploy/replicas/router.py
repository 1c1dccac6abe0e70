"""Send requests that start alike to the replica that has their blocks, unless it is much busier than another."""

import hashlib
from collections import Counter
from typing import Any

from pydantic_core import to_json
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from autodeploy.server.messages.body import ATTRIBUTION

PREFIX_LENGTH = 256  # of the prompt as JSON, in bytes: about two blocks of text
_SLACK = 8  # requests
_RATIO = 1.25


def prefix_key(request: Any) -> str:
    """The same for prompts that start alike, and for all turns of a conversation. Empty if there is no prompt."""
    if not isinstance(request, dict):
        return ""
    start = [_without_billing(request[key]) for key in ("system", "instructions") if request.get(key)]
    match request:
        case {"messages": list(messages)} | {"input": [dict(), *_] as messages}:
            roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
            start += messages[: roles.index("user") + 1 if "user" in roles else 1]
        case {"prompt": str(prompt) | list(prompt)} | {"input": str(prompt)}:
            start.append(prompt[:PREFIX_LENGTH])
    return hashlib.sha256(to_json(start)[:PREFIX_LENGTH]).hexdigest() if start else ""


def _without_billing(system: Any) -> Any:
    """Claude Code's first block differs in every request, and is no part of the prompt."""
    match system:
        case [{"text": str(text)}, *rest] if text.startswith(ATTRIBUTION):
            return rest
    return system


class PrefixRouter(ConsistentHashRouter):  # type: ignore[misc]
    """Ray's ring over the key. Alone, it would put all traffic with one system prompt on one replica."""

    def initialize_state(self, max_queue: int) -> None:
        super().initialize_state(num_fallback_replicas=1 << 20)  # all of them
        self._max_queue = max_queue
        # Each unfinished request's replica. Ray counts a request only once it is sent, which is too late in a burst.
        self._placed: dict[str, Any] = {}

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        if not (ranks and pending_request) or pending_request.future.done():
            return ranks
        load = Counter(self._placed.values())
        request = pending_request.metadata.internal_request_id
        least = min(load[replica.replica_id] for replica in candidate_replicas)
        most = min(_RATIO * least + _SLACK, self._max_queue - 1)
        ranks.sort(key=lambda rank: load[rank[0].replica_id] > most)
        self._placed[request] = ranks[0][0].replica_id
        pending_request.future.add_done_callback(lambda routed: routed.cancelled() and self._placed.pop(request, None))
        return ranks

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        self._placed.pop(internal_request_id, None)
