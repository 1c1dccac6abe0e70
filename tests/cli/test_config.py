from pathlib import Path


def test_the_table_gives_each_value_and_its_origin_verbatim(autodeploy):
    Path("[bold].yaml").write_text("kv_cache_config:\n  max_attention_window: [8]\n")
    status, out, _ = autodeploy("config", "any", "--config", "[bold].yaml")
    assert status == 0
    assert ["kv_cache_config.max_attention_window", "[8]", "[bold].yaml:2"] in [row.split() for row in out.splitlines()]
