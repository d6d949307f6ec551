"""Tiny language models of any architecture, with random weights, and prompts for them."""

import copy
import inspect
import os

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.models.auto import modeling_auto

VOCABULARY = 50
assert transformers.__version__ == os.environ.get("EXPECTED_TRANSFORMERS", "5.27.1")
IS_5 = not transformers.__version__.startswith("4.")
CACHE = "cache" if IS_5 else "past_key_values"
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    16: "hidden_size n_embd d_model word_embed_proj_dim intermediate_size ffn_dim d_ff n_inner "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "ffn_hidden_size",
    8: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim num_mel_bins max_source_positions",
    5: "sliding_window attention_chunk_size window_size block_size",
    4: "rotary_dim qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts "
    "n_routed_experts",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts_per_tok",
    1: "bos_token_id decoder_start_token_id n_group topk_group",
    0: "pad_token_id",
}


def tiny(kind, **settings):
    """`kind` is a model type, such as "llama". Large weights make each token depend on all."""
    config_class = transformers.CONFIG_MAPPING[kind]
    known = inspect.signature(config_class).parameters
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    chosen = {name: settings.pop(name) for name in list(settings) if "_implementation" in name}
    config = config_class(
        **{name: size for name, size in sizes.items() if name in known} | settings
    )
    if kind == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
    elif kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForSeq2SeqLM
    else:
        auto = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 5_000_000:
            raise ValueError(f"{kind} has sizes that were not made small")
    torch.manual_seed(0)
    model = auto.from_config(config, **chosen).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 0.4)
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, bos_token_id=1, decoder_start_token_id=1
    )
    return model


def pair(kind, **settings):
    """The same model on the CPU and on the device."""
    model = tiny(kind, **settings)
    return model, copy.deepcopy(model).to("xla")


def prompts(model, *lengths):
    """A batch, padded on the side that the model needs."""
    generator = torch.Generator().manual_seed(sum(lengths))
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def on_xla(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("xla"), tree)


def assert_generate_alike(models, inputs, **options):
    """The tokens, and the scores if there are any. Returns the CPU's outputs and ours."""
    torch.manual_seed(1)
    expected = models[0].generate(**inputs, **options)
    torch.manual_seed(1)
    got = models[1].generate(**on_xla(inputs), **options)
    if torch.is_tensor(expected):
        assert got.device.type == "xla"
        assert got.cpu().tolist() == expected.tolist()
        return expected, got
    assert type(got) is type(expected) and got.keys() == expected.keys()
    for name in expected.keys() - {CACHE}:
        wanted = on_xla(expected[name])
        torch.testing.assert_close(
            tree_map_only(torch.Tensor, lambda x: (x.is_cpu, x.cpu()), got[name]),
            tree_map_only(torch.Tensor, lambda x: (x.is_cpu, x.cpu()), wanted),
            atol=2e-3,
            rtol=1e-3,
        )
    return expected, got
