"""Records what transformers computes for the Llamas that dsv2 rewrites. Needs torch and transformers 5.17.

tests/data/default_model.json holds the default model's prompts, ids and float32 greedy answers. tests/data/llama is
a tiny random Llama with the expected.npz that make_checkpoints.py describes, which tests the rewrite offline.
"""

import json

import numpy as np
import torch
from make_checkpoints import ROOT, compute, randomise, write
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Answer with code."}, {"role": "user", "content": "Reverse a list in Python."}],
    [
        {"role": "user", "content": "My name is Zoë, and I keep 3 bees 🐝."},
        {"role": "assistant", "content": "Nice to meet you, Zoë!"},
        {"role": "user", "content": "Write a long story about them, starting with what they did on the first day."},
    ],
]


def default_model_answers() -> None:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
        AutoTokenizer.from_pretrained(NAME),
    )
    rows = []
    for messages in CHATS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.input_ids.shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        rows.append(
            {"messages": messages, "prompt": prompt.input_ids[0].tolist(), "answer": answer.tolist(), "text": text}
        )
    (ROOT.parent / "default_model.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def tiny_llama() -> None:
    sizes = {"vocab_size": 50, "hidden_size": 36, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 6}
    config = LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=True)
    model, folder = AutoModelForCausalLM.from_config(config), ROOT.parent / "llama"
    randomise(model, 0)
    write(model, folder, fp8=False)
    expected, margin = compute(model)
    assert expected, f"a near tie ({margin}): choose another seed"
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    tiny_llama()
    default_model_answers()
