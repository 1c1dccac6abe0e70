# 22 of the 26 layers see only 512 tokens. Sharing memory as if every request had the full 32,768
# leaves their pool 8% of it, and that pool then fills while the other stands nearly empty.
kv_cache_config:
  avg_seq_len: 4096
