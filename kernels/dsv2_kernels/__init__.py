"""The operations that the models are made of, each with a reference and gated candidates."""
