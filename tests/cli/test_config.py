from pathlib import Path


def test_the_table_gives_each_value_and_its_origin_verbatim(autodeploy):
    Path("[bold].yaml").write_text("kv_cache_config:\n  max_attention_window: [8]\n")
    status, out, _ = autodeploy("config", "any", "--config", "[bold].yaml")
    assert status == 0
    assert ["kv_cache_config.max_attention_window", "[8]", "[bold].yaml:2"] in [row.split() for row in out.splitlines()]


def test_a_misspelt_transform_is_an_error(autodeploy):
    Path("my.yaml").write_text("transforms:\n  group_kv_pool: false\n")
    status, out, err = autodeploy("config", "any", "--config", "my.yaml")
    assert (status, out) == (2, "")
    assert "my.yaml:2" in err
    assert "group_kv_pools" in err
