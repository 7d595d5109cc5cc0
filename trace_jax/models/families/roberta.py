"""RoBERTa: BERT, with positions that start after the padding token's id, and heads of its own."""

import dataclasses

from trace_jax.errors import require
from trace_jax.models.encoder import Encoder, Outside
from trace_jax.models.families import Config, bert

_EMBEDDING = {
    "roberta.embeddings.word_embeddings.weight": "embedding/tokens",
    "roberta.embeddings.token_type_embeddings.weight": "embedding/types",
    **bert.norm("roberta.embeddings.LayerNorm", "embedding/norm"),
    "roberta.embeddings.position_embeddings.weight": "embedding/positions",
}
_POOLER = r"roberta\.pooler\..*"  # older versions saved one, which no head reads
_MASKED = Outside(
    _EMBEDDING,
    {
        "lm_head.bias": "head/bias",
        **bert.dense("lm_head.dense", "head/dense"),
        **bert.norm("lm_head.layer_norm", "head/norm"),
    },
    bert.tied("roberta", "lm_head"),
    _POOLER,
)
_CLASSIFIER = Outside(
    _EMBEDDING,
    bert.dense("classifier.dense", "head/dense") | bert.dense("classifier.out_proj", "head"),
    {},
    _POOLER,
)


def read(config: Config) -> Encoder:
    plain = bert.read(config.with_defaults(pad_token_id=1))
    first = 0 if plain.padding is None else plain.padding + 1
    require(
        0 < first < plain.context,
        f"pad_token_id is {plain.padding}, and its positions are counted from there. Mend it.",
    )
    return dataclasses.replace(
        plain,
        context=plain.context - first,
        first_position=first,
        head_activation="tanh" if plain.classes else "gelu",
        outside=_CLASSIFIER if plain.classes else _MASKED,
        head_dropouts=(plain.head_dropouts[1],) * 2,
    )
