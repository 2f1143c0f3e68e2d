"""Tiny instances of transformers' architectures, built from their default configs."""

import inspect

import torch
import transformers as tf

SMALL = {
    16: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size projection_dim
        word_embed_proj_dim pooler_hidden_size attention_hidden_size true_hidden_size
        intra_bottleneck_size projection_size output_hidden_size encoder_hidden_size""",
    32: """intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner dff
        ffn_hidden_size intermediate_size_mlp mlp_dim""",
    8: """head_dim d_kv d_head moe_intermediate_size shared_expert_intermediate_size kv_lora_rank
        q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim shared_intermediate_size""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim state_size
        num_conv_pos_embedding_groups""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_attention_heads num_heads n_head n_heads num_key_value_heads
        encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k""",
    1: "n_group topk_group first_k_dense_replace",
    64: "vocab_size max_position_embeddings n_positions",
}
SIZES = {key: size for size, keys in SMALL.items() for key in keys.split()}
SIZES |= {"image_size": 32, "patch_size": 8}


def shrunk(defaults):
    """The arguments that make a config small, and the configs inside it."""
    fields = defaults.to_dict()
    small = {k: SIZES[k] for k, v in fields.items() if k in SIZES and type(v) is int}
    small |= {k: 3 for k, v in fields.items() if "token_id" in k and type(v) is int and v > 60}
    for key, inner in vars(defaults).items():
        if isinstance(inner, tf.PreTrainedConfig):
            small[key] = shrunk(inner) | {"model_type": inner.model_type}
    return small


def config_for(name, **changes):
    kind = getattr(tf, name).config_class
    options = shrunk(kind())
    for key, value in changes.items():
        options[key] = options.get(key, {}) | value if isinstance(value, dict) else value
    return kind(**options)


def tiny(name, seed=0, **changes):
    """A model in which no two tensors are alike, so that a mix-up shows."""
    torch.manual_seed(seed)
    model = getattr(tf, name)(config_for(name, **changes)).eval()
    fixed = getattr(model, "_keys_to_ignore_on_save", None) or ()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and key not in fixed:
                tensor += 0.05 * torch.rand_like(tensor)
    return model


def outputs(model):
    """The floating-point outputs for one fixed input."""
    torch.manual_seed(0)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(4, 12)[None]
    inputs = {
        "input_ids": tokens,
        "decoder_input_ids": tokens,
        "pixel_values": torch.randn(1, 3, 32, 32),
        "input_values": torch.randn(1, 800),
        "input_features": torch.randn(1, getattr(config, "num_mel_bins", 1), 16),
    }
    inputs = {key: value for key, value in inputs.items() if key in accepted}
    if "input_ids" in inputs and (image := getattr(config, "image_token_id", None)):
        inputs["input_ids"] = torch.cat([torch.full((1, 16), image), tokens], 1)
    with torch.no_grad():
        result = model(**inputs)
    found = [t for t in result.values() if torch.is_tensor(t) and t.is_floating_point()]
    return torch.cat([tensor.flatten() for tensor in found])
