"""A byte-level tokenizer with a chat template, saved by transformers."""

import tokenizers
import transformers


def save_chat_tokenizer(folder, text, special, template, starts):
    inner = tokenizers.ByteLevelBPETokenizer(trim_offsets=False)
    inner.train_from_iterator([text] * 2, 400, special_tokens=special, show_progress=False)
    if starts:
        opened = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        inner.post_processor = opened
    peer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
    )
    peer.chat_template = template
    peer.save_pretrained(folder)
    return peer
