"""The headings of `--help`, the common flags first. A command's own flags come before them all."""

GROUPS = {
    "common": """
        config host http_port port api_key served_model_name max_model_len drafter device threads
        quantization kv_cache_memory_bytes max_num_seqs""",
    "the model": """
        revision hf_overrides override_generation_config served_model_alias lora_modules convert""",
    "chat, tools and logprobs": """
        chat_template default_chat_template_kwargs tool_call_parser reasoning_parser max_logprobs
        logprobs_mode strict_fields responses_store_bytes""",
    "images": "max_image_tokens mmproj allowed_media_domains",
    "drafting": """
        draft_tokens draft_branches draft_timeout draft_quantization draft_device draft_ahead
        overlap_rounds ngram_max_match ngram_prefer ngram_keep ngram_pool ngram_max_entries""",
    "computing": """
        dtype keep_float16 kernels exact enforce_eager mla_prefill max_num_batched_tokens""",
    "the KV cache": """
        kv_cache_dtype gpu_memory_utilization enable_prefix_caching block_size shm_dir kv_disk_dir
        kv_disk_bytes kv_host_bytes""",
    "replicas, ranks and hosts": """
        verifiers prefill min_prefill_tokens kv_transport kv_transfer_timeout tensor_parallel_size
        data_parallel_attention nnodes node_rank master_addr master_port""",
    "security": """
        admin_key ssl_certfile ssl_keyfile mesh_tls_dir allowed_origins share_cache_between_keys
        trust_control_tokens keyless_load_metrics""",
    "load and faults": """
        max_num_queued_seqs client_timeout heartbeat_timeout stall_timeout failover_timeout
        drain_timeout""",
    "logs": "log_level log_format",
}
# Each flag's heading, in the order to show them.
HEADINGS = {name: heading for heading, names in GROUPS.items() for name in names.split()}
