# Models whose accuracy is tested against transformers. A model needs no entry here to run.
#   yaml_extra           files in this folder, layered over default.yaml in every deployment of the model
#   test.random_weights  a folder under tests/models: the test runs that architecture with seeded random weights
#   test.settings        settings for the test alone
models:
  - name: HuggingFaceTB/SmolLM2-135M-Instruct
  - name: openai-community/gpt2
  - name: distilbert/distilgpt2
  - name: google/gemma-3-1b-it
    yaml_extra: [gemma3_1b.yaml]
    test:
      random_weights: gemma-3-1b
      # Just under the local window of 512, so that local and global layers must share one pool.
      settings: {max_seq_len: 511}
  - name: meta-llama/Llama-3.2-1B
    test: {random_weights: llama-3.2-1b}
  - name: meta-llama/Llama-3.1-8B
    test: {random_weights: llama-3.1-8b}
  - name: Qwen/Qwen3-0.6B
    test: {random_weights: qwen3-0.6b}
  - name: TinyLlama/TinyLlama-1.1B-Chat-v1.0
    test: {random_weights: tinyllama-1.1b}
