"""One decoder for the Hugging Face families that `from_pretrained` reads."""
