# vLLM's spellings and ours, a repeated flag, and values that YAML would read as numbers.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
revision: 0123
served_model_name: [chat, 1.10]
api-key: [first-key, second-key]
max-model-len: 4K
max_num_seqs: 8
drafter: [ngram, model:HuggingFaceTB/SmolLM2-135M-Instruct]
draft-timeout: 50ms
enable-prefix-caching: false
kv-cache-memory-bytes: 512MiB
allowed-origins:
  - https://chat.example.com
trust-remote-code: true
