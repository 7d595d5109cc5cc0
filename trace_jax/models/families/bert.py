"""BERT: an encoder with learned positions and token types, for masked tokens or for classes."""

from collections.abc import Mapping

from trace_jax.errors import require
from trace_jax.models.decoder import Attention, FeedForward, Holds, LayerNorm, Names
from trace_jax.models.encoder import Encoder, Outside
from trace_jax.models.families import Config, require_built_in
from trace_jax.models.profile import CLASSES, NEXT_TOKEN, class_names, saved_class, stated_objective

_MODULES = {
    "attention.self.query": Holds(["attention/query"]),
    "attention.self.key": Holds(["attention/key"]),
    "attention.self.value": Holds(["attention/value"]),
    "attention.output.dense": Holds(["attention/out"], transposed=True),
    "attention.output.LayerNorm": Holds(["attention_norm"]),
    "intermediate.dense": Holds(["feed_forward/up"]),
    "output.dense": Holds(["feed_forward/down"], transposed=True),
    "output.LayerNorm": Holds(["feed_forward_norm"]),
}


def dense(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}/kernel", f"{theirs}.bias": f"{ours}/bias"}


def norm(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}/scale", f"{theirs}.bias": f"{ours}/bias"}


def tied(body: str, head: str) -> Mapping[str, str]:
    return {
        f"{head}.decoder.weight": f"{body}.embeddings.word_embeddings.weight",
        f"{head}.decoder.bias": f"{head}.bias",
    }


_EMBEDDING = {
    "bert.embeddings.word_embeddings.weight": "embedding/tokens",
    "bert.embeddings.position_embeddings.weight": "embedding/positions",
    "bert.embeddings.token_type_embeddings.weight": "embedding/types",
    **norm("bert.embeddings.LayerNorm", "embedding/norm"),
}
_MASKED = Outside(
    _EMBEDDING,
    {
        "cls.predictions.bias": "head/bias",
        **dense("cls.predictions.transform.dense", "head/dense"),
        **norm("cls.predictions.transform.LayerNorm", "head/norm"),
    },
    tied("bert", "cls.predictions"),
    unread=r"(bert\.pooler|cls\.seq_relationship)\..*",  # they predict the next sentence
)
_CLASSIFIER = Outside(
    _EMBEDDING, dense("bert.pooler.dense", "head/dense") | dense("classifier", "head"), {}, ""
)


def read(config: Config) -> Encoder:
    config = config.with_defaults(
        pad_token_id=0, max_position_embeddings=512, tie_word_embeddings=True
    )
    objective, common = stated_objective(config.given), config.common()
    require(
        objective or not saved_class(config.given),
        f"it is a {saved_class(config.given)}, which has no head, and so no loss. Give a masked "
        "language model or a sequence classifier.",
    )
    require_built_in(objective != NEXT_TOKEN, f"{saved_class(config.given)} is not implemented.")
    for name in ("is_decoder", "is_causal"):
        config.only(name, False)
    config.only("position_embedding_type", "absolute")
    classes = class_names(config.given) if objective == CLASSES else ()
    if not classes:
        config.only("tie_word_embeddings", True)
    heads, padding = config.take("num_attention_heads", int), config.given["pad_token_id"]
    require(isinstance(padding, int | None), f"pad_token_id is {padding!r}. Give one id, or null.")
    activation = config.activation("hidden_act", "gelu")
    dropout = config.take("hidden_dropout_prob", float, 0.1)
    common["tied"] = not classes
    return Encoder(
        **common,
        attention=Attention(
            heads=heads,
            key_heads=heads,
            head_width=common["width"] // heads,
            rotary=None,
            biased=("qkv", "out"),
            dropout=config.take("attention_probs_dropout_prob", float, 0.1),
        ),
        feed_forward=FeedForward(config.take("intermediate_size", int), activation, biased=True),
        norm=LayerNorm(config.take("layer_norm_eps", float, 1e-12)),
        names=Names(
            _MODULES, body=common["family"], positions="position_embeddings", layers="encoder.layer"
        ),
        padding=padding,
        embedding_dropout=dropout,
        update_dropout=dropout,
        token_types=config.take("type_vocab_size", int, 2),
        head_activation="tanh" if classes else activation,
        outside=_CLASSIFIER if classes else _MASKED,
        classes=classes,
        head_dropouts=(0, config.take("classifier_dropout", float, dropout) if classes else 0),
    )
