"""Tiny encoders and classifiers of transformers, and a tokenizer for them."""

import torch
import transformers

_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a dog cat bark sleep ##s and"
_SIZES = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 24, "max_position_embeddings": 20, "layer_norm_eps": 0.01}


def tiny_with(head, family, seed=0, **options):
    """`head` is as in `AutoModelFor<head>`. Biases and norms are random too."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | options)
    auto = getattr(transformers, f"AutoModelFor{head}")
    network = auto.from_config(config, attn_implementation="eager")
    random = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data = 0.3 * torch.randn(weight.shape, generator=random) + is_scale
    return network.eval()


def save_word_pieces(folder):
    vocabulary = {word: index for index, word in enumerate(_WORDS.split())}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    tokenizer.save_pretrained(folder)
    return tokenizer
