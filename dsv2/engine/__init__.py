"""Generation for many prompts at once. `llm` is the public face; `pages` and `scheduler` are plain Python."""
