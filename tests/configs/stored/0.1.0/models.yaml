# Models whose accuracy is tested against transformers. A model needs no entry here to run.
#   yaml_extra           files in this folder, layered over default.yaml in every deployment of the model
#   test.random_weights  a folder under tests/models: the test runs that architecture with seeded random weights
#   test.task            generate (the default), embed, rerank or classify
#   test.settings        settings for the test alone
#   references           scores that `autodeploy eval` holds the model to; docs/evaluation.md has the fields
models:
  - name: HuggingFaceTB/SmolLM2-135M-Instruct
    references:
      - task: lambada_openai
        scores: {acc: 0.385, perplexity: 25.128}
        samples: 200
        source: transformers 5.27.1 in float32, on the first 200 passages
        first_document: "d3454dd3761b"
  - name: openai-community/gpt2
    references:
      - task: lambada_openai
        scores: {acc: 0.3256, perplexity: 40.06}
        samples: 5153
        source: https://github.com/EleutherAI/lm-evaluation-harness/issues/2159
        first_document: "d3454dd3761b"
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
  # With fewer layers, so that the float32 reference fits on one GPU.
  - name: deepseek-ai/DeepSeek-V2-Lite
    test:
      random_weights: deepseek-v2-lite
      settings: {model_kwargs: {num_hidden_layers: 4}}
  - name: Qwen/Qwen3-30B-A3B
    test:
      random_weights: qwen3-30b-a3b
      settings: {model_kwargs: {num_hidden_layers: 4}}
  - name: Qwen/Qwen3-Next-80B-A3B-Instruct
    test:
      random_weights: qwen3-next-80b-a3b-8-layers
      settings: {model_kwargs: {num_hidden_layers: 4}}
  - name: sentence-transformers/all-MiniLM-L6-v2
    test: {task: embed}
  - name: cross-encoder/ms-marco-MiniLM-L6-v2
    test: {task: rerank}
  - name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    test: {task: classify}
