"""Writes what transformers computes for fine-tuning and for edits, beside two of make_checkpoints.py's checkpoints.

Needs torch and transformers 5.17, and nothing from dsv2. Every document is run by itself, in float32, so no packing of
transformers' is trusted. Each folder's tuning.npz holds:

    tokens, segment_ids, weights [2, 48]    packed documents with padding, and how much each token's prediction counts
    logprobs [2, 48]                        of each token after those before it in its document, or 0
    cross_entropy, balance                  their weighted mean, negated; the papers' sequence-wise balance loss
    router_logits [2, 48, experts]          of the last layer
    gradient.NAME                           of cross_entropy + BALANCE * balance, for each parameter
    gradient.embeddings [2, 48, hidden]     the same, for the input embeddings
    curvature [2, 48, hidden]               the Hessian for the embeddings, times the embeddings with `hidden` reversed
    vector, experts, edited [20, vocab]     the logits of tokens[1, :20] with `vector` added to layer 0's output at
                                            STEERED, and `experts` chosen in the last layer at REROUTED
"""

import sys
from typing import Any

import numpy as np
import torch
from make_checkpoints import LEAST_MARGIN, ROOT, WITH_GRADIENTS, Margins, stacked_gradients
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

# Documents longer and shorter than the indexer's top 12, one of one token, and one across the mask's first word.
RUNS = [[(0, 3), (1, 17), (2, 1), (0, 2), (7, 21), (0, 4)], [(3, 35), (1, 8), (2, 5)]]
BALANCE = 0.5
STEERED, REROUTED = [3, 17], [5, 18]


def router_input(model: PreTrainedModel, found: list[torch.Tensor]) -> Any:
    return model.model.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0]))


def scores_of(model: PreTrainedModel, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = x @ model.model.layers[-1].mlp.gate.weight.T
    return logits, logits.softmax(-1) if model.config.model_type == "deepseek_v2" else logits.sigmoid()


def tune(model: PreTrainedModel, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> dict[str, Any]:
    count, top_k = model.config.n_routed_experts, model.config.num_experts_per_tok
    embeddings = model.get_input_embeddings()(tokens)
    logprobs, router_logits = torch.zeros(tokens.shape), torch.zeros(*tokens.shape, count)
    predicted, balances, inputs, choices = torch.zeros(tokens.shape), [], [], []
    experts = model.model.layers[-1].mlp.experts
    with router_input(model, inputs), experts.register_forward_pre_hook(lambda _, given: choices.append(given[1])):
        for row, document in sorted({(row, id) for row, line in enumerate(ids.tolist()) for id in line if id}):
            [columns] = torch.where(ids[row] == document)
            logits = model(inputs_embeds=embeddings[row, columns][None], use_cache=False).logits[0]
            logprobs[row, columns[1:]] = logits[:-1].log_softmax(-1).gather(1, tokens[row, columns[1:], None])[:, 0]
            predicted[row, columns[1:]] = 1
            router_logits[row, columns], scores = scores_of(model, inputs[-1])
            load = torch.bincount(choices[-1].flatten(), minlength=count) * count / (top_k * len(columns))
            balances.append((load * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum())
    cross_entropy = -(weights * logprobs).sum() / (weights * predicted).sum()
    balance = torch.stack(balances).mean()
    loss = cross_entropy + BALANCE * balance
    [slope] = torch.autograd.grad(loss, embeddings, create_graph=True)
    [curvature] = torch.autograd.grad(slope, embeddings, embeddings.detach().flip(-1), retain_graph=True)
    loss.backward()
    found = {"logprobs": logprobs, "router_logits": router_logits, "cross_entropy": cross_entropy, "balance": balance}
    gradients = stacked_gradients(model) | {"embeddings": slope}
    return found | {"curvature": curvature} | {f"gradient.{name}": gradient for name, gradient in gradients.items()}


def edit(model: PreTrainedModel, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    config, inputs = model.config, []
    vector, forced = torch.randn(config.hidden_size), torch.tensor([7, 0, 4])

    def steer(_: Any, given: Any, output: Any) -> None:
        (output[0] if isinstance(output, tuple) else output)[0, STEERED] += vector

    def reroute(_: Any, given: tuple[torch.Tensor, ...]) -> None:
        shares = scores_of(model, inputs[-1])[1][REROUTED][:, forced]
        if config.model_type != "deepseek_v2":
            shares /= shares.sum(-1, keepdim=True)
        given[1][REROUTED], given[2][REROUTED] = forced, shares * config.routed_scaling_factor

    with (
        torch.no_grad(),
        router_input(model, inputs),
        model.model.layers[0].register_forward_hook(steer),
        model.model.layers[-1].mlp.experts.register_forward_pre_hook(reroute),
    ):
        return {"vector": vector, "experts": forced, "edited": model(tokens[None], use_cache=False).logits[0]}


def make(name: str) -> None:
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model = AutoModelForCausalLM.from_pretrained(ROOT / name, **options)
    ids = torch.tensor([[id for id, length in row for _ in range(length)] for row in RUNS])
    for seed in range(1000):
        torch.manual_seed(seed)
        model.zero_grad()
        tokens, weights = torch.randint(model.config.vocab_size, ids.shape), torch.randint(3, ids.shape).float()
        with Margins() as margins:
            found = tune(model, tokens, ids, weights) | edit(model, tokens[1, :20])
        if margins.least > LEAST_MARGIN:
            found |= {"tokens": tokens, "segment_ids": ids, "weights": weights}
            np.savez_compressed(ROOT / name / "tuning.npz", **{key: t.detach().numpy() for key, t in found.items()})
            print(f"{name}: seed {seed}, closest call {margins.least:.1e}")
            return
    sys.exit(f"{name}: every seed has a near tie")


if __name__ == "__main__":
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name in WITH_GRADIENTS:
        make(name)
