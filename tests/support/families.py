"""Small configs of every family, for `write_checkpoint`."""

import torch

from support.checkpoints import LATENT, V2, V3, VOCAB_SIZE

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
DEEPSEEK_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
MINISTRAL_YARN = (
    YARN
    | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
    | {"mscale": 1.0, "mscale_all_dim": 1.0}
)
MOE = {
    "family": "Qwen3Moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
PHI = {"family": "Phi3", "pad_token_id": 0}
PHI4_MINI = PHI | {
    "tie_word_embeddings": True,
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.0, 1.1, 1.2, 1.4, 1.5],
        "long_factor": [1.0, 1.5, 2.0, 3.0, 3.5, 4.0],
    },
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
GLM = {
    "family": "Glm4Moe",
    "head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
# As E2B and E4B are: with per-layer embeddings, and two layers that read earlier ones' caches.
GEMMA4_SMALL = {
    "family": "Gemma4Text",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *MIXED["layer_types"] * 2],
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
# As 12B and 31B are: layers without a window have fewer kv heads, and no values of their own.
GEMMA4_LARGE = MIXED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
# Every kind of layer at once, with experts as 26B has them.
GEMMA4 = (
    GEMMA4_LARGE
    | GEMMA4_SMALL
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
)
GPT_OSS = {
    "family": "GptOss",
    "head_dim": 16,
    "intermediate_size": 96,
    "sliding_window": 20,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "rope_parameters": YARN | {"truncate": False},
}
QWEN3_5 = {
    "family": "Qwen3_5Text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
GATED_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
QWEN3_5_MOE = QWEN3_5 | GATED_EXPERTS | {"family": "Qwen3_5MoeText"}
QWEN3_NEXT = QWEN3_5 | GATED_EXPERTS | {"family": "Qwen3Next", "mlp_only_layers": [0]}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN3_VL_VISION = QWEN_VISION | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
KIMI_VISION = {"vision_config": VISION | {"pos_emb_height": 4}, "projection_hidden_size": 16}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2]}
# With fewer heads, scores of 0 would tie, and transformers breaks ties in its own way.
INDEXER = {"index_n_heads": 20, "index_head_dim": 14, "index_topk": 12, "num_hidden_layers": 3}
NEMOTRON = {
    "family": "NemotronH",
    "layers_block_type": ["linear_attention", "mlp", "linear_attention", "full_attention", "moe"],
    "head_dim": 24,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
GRANITE4 = GRANITE | {
    "family": "GraniteMoeHybrid",
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 40,
    "tie_word_embeddings": True,
}
VARIANTS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-sharded": {"shard_size": "40KB"},
    "llama-float16": {"dtype": torch.float16},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "llama-small-heads": {"num_attention_heads": 8, "num_key_value_heads": 8},
    "llama3-rope": {"rope_parameters": LLAMA3},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"family": "Mistral", "sliding_window": None, "head_dim": 24},
    "mistral-sliding": {"family": "Mistral", "sliding_window": 20},
    "mistral-small-3": {"family": "Mistral", "sliding_window": None, "head_dim": 24}
    | {"wrapper": {"family": "Mistral3", "vision_config": VISION, "tie_word_embeddings": False}},
    "ministral3": {"family": "Ministral3", "head_dim": 24, "tie_word_embeddings": True}
    | {"rope_parameters": MINISTRAL_YARN, "max_position_embeddings": 128}
    | {"wrapper": {"family": "Mistral3", "vision_config": VISION}},
    "minimax-m2": {"family": "MiniMaxM2", "head_dim": 24, "rotary_dim": 12}
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "scoring_func": "sigmoid"},
    "qwen2": {"family": "Qwen2"},
    "qwen2-sliding": {"family": "Qwen2", **SLIDING},
    "qwen2-yarn": {"family": "Qwen2", "rope_parameters": YARN},
    "qwen3": {"family": "Qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "family": "Qwen3",
        "rope_parameters": YARN
        | {"beta_fast": 8, "beta_slow": 2, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False},
    },
    "qwen3-moe": MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3-moe-every-other": MOE | {"decoder_sparse_step": 2, "attention_bias": True},
    "qwen2.5-vl": {"family": "Qwen2_5_VLText", "rope_parameters": MROPE}
    | {"wrapper": {"family": "Qwen2_5_VL", "vision_config": QWEN_VISION | {"out_hidden_size": 64}}},
    "qwen3-vl": {"family": "Qwen3VLText", "head_dim": 16, "rope_parameters": MROPE}
    | {"wrapper": {"family": "Qwen3VL", "vision_config": QWEN3_VL_VISION}},
    "qwen3-vl-moe": MOE
    | {"family": "Qwen3VLMoeText", "rope_parameters": MROPE, "moe_intermediate_size": 32}
    | {"wrapper": {"family": "Qwen3VLMoe", "vision_config": QWEN3_VL_VISION}},
    "qwen3.5-multimodal": QWEN3_5
    | {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 3, "attention_bias": True}
    | {"wrapper": {"family": "Qwen3_5", "vision_config": QWEN_VISION}},
    "qwen3.5": QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3.5-moe": QWEN3_5_MOE,
    "qwen3-next": QWEN3_NEXT | {"norm_topk_prob": False},
    "deepseek-v2-lite": V2 | {"q_lora_rank": None, "rope_parameters": DEEPSEEK_YARN},
    "deepseek-v2": V2
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"routed_scaling_factor": 3.0, "attention_bias": True, "rms_norm_eps": 1e-3},
    "deepseek-v3": V3 | {"rope_parameters": DEEPSEEK_YARN},
    "deepseek-v3-plain": V3
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "kimi-k2.5": V3
    | {"n_group": 1, "topk_group": 1}
    | {"wrapper": {"family": "Kimi_K25", "tie_word_embeddings": False} | KIMI_VISION},
    "glm4.7-flash": LATENT | {"family": "Glm4MoeLite", "norm_topk_prob": True},
    "sparse-deepseek": V3 | INDEXER | {"family": "DeepseekV32", "rope_parameters": DEEPSEEK_YARN},
    "glm5": LATENT | INDEXER | {"family": "GlmMoeDsa", "indexer_types": ["full", "shared", "full"]},
    "nemotron-h": NEMOTRON
    | {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "n_groups": 4}
    | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False, "conv_kernel": 3},
    "nemotron3": NEMOTRON | {"moe_latent_size": 32},
    "granite4-dense": GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granite4": GRANITE4 | {"num_local_experts": 6},
    "smollm3": {"family": "SmolLM3", "pad_token_id": 0, "no_rope_layer_interval": 2},
    "smollm3-sliding": {"family": "SmolLM3", "pad_token_id": 0, "no_rope_layers": [0, 1]}
    | {"use_sliding_window": True, "sliding_window": 20},
    "granite": {"family": "Granite", **GRANITE, "attention_bias": True, "mlp_bias": True},
    "granite-moe": {"family": "GraniteMoe", **GRANITE, "tie_word_embeddings": True},
    "phi3": PHI | {"sliding_window": 20},
    "phi4-mini": PHI4_MINI,
    "olmo2": {"family": "Olmo2"},
    "olmo3": {"family": "Olmo3", **MIXED}
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}},
    "mixtral": {"family": "Mixtral", "sliding_window": 20},
    "glm4.5": GLM | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4.5-air": GLM | {"n_group": 4, "topk_group": 2},
    "gemma3": {"family": "Gemma3Text", **MIXED, "head_dim": 24, "query_pre_attn_scalar": 32}
    | {"final_logit_softcapping": 3.0},
    "gemma3-multimodal": {"family": "Gemma3Text", **MIXED, "head_dim": 24}
    | {"wrapper": {"family": "Gemma3", "vision_config": VISION, "mm_tokens_per_image": 4}},
    "gemma4-small": GEMMA4_SMALL | {"wrapper": {"family": "Gemma4"}},
    "gemma4-unified": GEMMA4_LARGE | {"family": "Gemma4UnifiedText"},
    "gemma4": GEMMA4,
    "gpt-oss": GPT_OSS | {"swiglu_alpha": 1.3, "swiglu_limit": 1.5},
}
# Those with windowed groups or recurrent layers. Gemma 3's windowed layers fill two groups.
HYBRIDS = {
    "gemma3": VARIANTS["gemma3"]
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *MIXED["layer_types"]]},
    "gemma4": GEMMA4,
    "gpt-oss": VARIANTS["gpt-oss"],
    "qwen3.5": QWEN3_5,
    "nemotron3": VARIANTS["nemotron3"] | {"mamba_head_dim": 8, "head_dim": 32},
}
