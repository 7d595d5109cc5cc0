"""The text model of a multimodal Gemma 3, which is all of it that reads text.

Its weights are found under their prefix, as a wrapped model's are, and the others are passed over.
"""

from trace_jax.models.decoder import Decoder
from trace_jax.models.families import Config, gemma3_text


def read(config: Config) -> Decoder:
    text = Config(config.take("text_config", dict, {}), config.ignored)
    text.only("model_type", "gemma3_text")
    text.refuse_what_no_family_has()
    # The head belongs to the outer model, which caps no logits.
    tied = config.with_defaults(tie_word_embeddings=True).take("tie_word_embeddings", bool, False)
    text.only("final_logit_softcapping", None)
    return gemma3_text.read(
        text.changed(model_type="gemma3", tie_word_embeddings=tied, final_logit_softcapping=None)
    )
