"""A generated model with a real tokenizer."""

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM


def write_fast_model(folder, tokenizer_from, markers=(), **settings):
    """One layer with next to no arithmetic, so that the mesh takes the time and not the model."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_from)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 8, "intermediate_size": 16}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes | settings)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
