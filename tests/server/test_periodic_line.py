import logging

from autodeploy.server.metrics import Metrics
from autodeploy.server.periodic_line import PeriodicLine


def test_the_line_covers_its_period_and_an_idle_server_says_so_once(caplog):
    stats = {"running": 2, "waiting": 1, "kv_pools": [{"blocks": 8, "blocks_in_use": 1}]}
    metrics = Metrics("m", lambda: stats)
    line = PeriodicLine(metrics)
    metrics.prompt_tokens.inc(200)
    metrics.cache_queries.inc(200)
    metrics.cache_hits.inc(50)
    metrics.generation_tokens.inc(35)
    with caplog.at_level(logging.INFO, "autodeploy"):
        line.write(10)
        stats = {"running": 0, "waiting": 0, "kv_pools": []}
        line.write(10)
        line.write(10)
    busy, idle = caplog.messages
    assert busy == (
        "Prompts 20.0 tokens/s, output 3.5 tokens/s, 2 running, 1 waiting, KV cache 12.5% used, "
        "25.0% of prompt tokens reused."
    )
    assert idle.startswith("Prompts 0.0 tokens/s, output 0.0")
