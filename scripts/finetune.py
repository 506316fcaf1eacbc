"""Fine-tunes a model on conversations with LoRA, to copy and change. Run the same command again to resume.

python scripts/finetune.py chats.jsonl run
dsv2 generate "Who keeps the bees?" --adapter run/adapter
"""

import argparse
import hashlib
import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dsv2
from dsv2.checkpoint import check_can_save, open_checkpoint
from dsv2.files import read_text
from dsv2.text import ChatExample, Tokenizer

KEYS = ("messages", "tools", "chat_template_kwargs")

type Row = list[ChatExample]
type State = dict[str, Any]


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help='JSON Lines, each with "messages", and any "tools" or "chat_template_kwargs"')
    add("output", type=Path, help="gets checkpoints/ to resume from, and at the end adapter/ in PEFT's format")
    add("--model", help="a hub id or a folder; without it, a small default")
    add("--tokenizer", help="a file in place of the model's own")
    add("--chat-template", help="a file in place of the model's own")
    add("--dtype", choices=["bfloat16", "float32"], help="of the frozen weights and the activations")
    add("--quantize", help="fp8, int8 or int4, for the frozen weights")
    add("--mesh", help="such as data=8, or data=2,expert=4")
    add("--targets", nargs="+", default=["o_proj", "down_proj"], help="projections (default: %(default)s)")
    add("--rank", type=int, default=8, help="(default: %(default)s)")
    add("--alpha", type=float, help="updates are scaled by alpha / rank (default: the rank)")
    add("--length", type=int, default=1024, help="tokens in a row of packed examples (default: %(default)s)")
    add("--skip-long", action="store_true", help="leave out the examples that are longer than a row")
    add("--batch", type=int, default=1, help="rows in a step, over all devices (default: %(default)s)")
    add("--epochs", type=int, default=1, help="(default: %(default)s)")
    add("--learning-rate", type=float, default=5e-4, help="at its peak (default: %(default)s)")
    add("--balance", type=float, help="the balance loss's factor (default: 0.001 if the model has a router)")
    add("--seed", type=int, default=0, help="for the adapters and the order of the examples (default: %(default)s)")
    add("--save-every", type=int, default=100, help="steps (default: %(default)s)")
    args = parser.parse_args(arguments)
    for name in ("length", "batch", "epochs", "learning_rate", "save_every"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"{flag(name)} must be positive")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    return args


def flag(name: str) -> str:
    return name if name == "data" else f"--{name.replace('_', '-')}"


def say(text: str) -> None:
    print(text, file=sys.stderr)


def read_examples(path: Path, tokenizer: Tokenizer, length: int, skip_long: bool) -> list[ChatExample]:
    examples, too_long, unused = [], {}, set()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(record := json.loads(line), dict) or "messages" not in record:
                raise dsv2.Error('each line must be an object with "messages".')
            example = tokenizer.encode_example(**{key: record.pop(key) for key in KEYS if key in record})
        except json.JSONDecodeError as error:
            raise dsv2.Error(f"{path}, line {number}, column {error.colno}: not valid JSON ({error.msg}).") from None
        except dsv2.Error as error:
            raise dsv2.Error(f"{path}, line {number}: {error}") from None
        unused |= record.keys()
        if len(example.token_ids) > length:
            too_long[number] = len(example.token_ids)
        else:
            examples.append(example)
    if unused:
        say(f"These keys of {path} are not used: {', '.join(sorted(unused))}.")
    if too_long:
        found = f"{len(too_long)} in {path}, first on line {min(too_long)}, of up to {max(too_long.values())} tokens"
        if not skip_long:
            raise dsv2.Error(f"Examples are longer than --length {length}: {found}. Raise it, or give --skip-long.")
        say(f"Leaving out the examples that are longer than --length {length}: {found}.")
    if not examples:
        raise dsv2.Error(f"{path} holds no example to train on.")
    return examples


def plan_batches(examples: list[ChatExample], length: int, batch: int, epochs: int, seed: int) -> list[list[Row]]:
    """Every step's rows. They follow from the settings, so a step's number is also the position in the data."""
    rng, rows, room = np.random.default_rng(seed), [], 0
    for index in np.concatenate([rng.permutation(len(examples)) for _ in range(epochs)]):
        if (size := len(examples[index].token_ids)) > room:
            rows.append([])
            room = length
        rows[-1].append(examples[index])
        room -= size
    return [rows[start : start + batch] for start in range(0, len(rows), batch)]


def as_arrays(rows: list[Row], length: int, batch: int) -> dict[str, np.ndarray]:
    """The arguments of `model.loss`. What no example fills is padding."""
    tokens, segment_ids, weights = np.zeros((3, batch, length), np.int32)
    for row, examples in enumerate(rows):
        end = 0
        for segment, example in enumerate(examples, 1):
            span = row, slice(end, end := end + len(example.token_ids))
            tokens[span], segment_ids[span], weights[span] = example.token_ids, segment, example.assistant_mask
    return {"tokens": tokens, "segment_ids": segment_ids, "weights": weights}


def settings_of(args: argparse.Namespace, examples: list[ChatExample]) -> dict[str, Any]:
    """What decides the result. The data counts by its tokens, so the file may move."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(repr(tuple(example)).encode())
    given = {name: value for name, value in vars(args).items() if name not in ("output", "save_every")}
    return given | {"data": f"{len(examples)} examples (SHA-256 {digest.hexdigest()[:16]})"}


@contextmanager
def reading(saves: ocp.CheckpointManager, step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises whatever the damage first trips.
        raise dsv2.Error(
            f"Cannot read {saves.directory}/{step}. Remove it to go further back. {error!s:.200}"
        ) from None


def check_same_run(saves: ocp.CheckpointManager, step: int, settings: dict[str, Any]) -> None:
    with reading(saves, step):
        if not (saved := saves.metadata(step).custom_metadata):
            raise ValueError("Its settings are missing.")
    changed = [f"{flag(key)} was {saved.get(key)}, not {now}" for key, now in settings.items() if saved.get(key) != now]
    if changed:
        raise dsv2.Error(f"{saves.directory} is of another run: {'; '.join(changed)}. Give another output folder.")


def train(
    model: dsv2.Model, batches: list[list[Row]], saves: ocp.CheckpointManager, settings: Any, args: argparse.Namespace
) -> None:
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    balance = 0.001 * any(model.config.moe_layers) if args.balance is None else args.balance
    peak, warmup = args.learning_rate, len(batches) // 20
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    state = {"adapters": adapters, "optimizer": optimizer.init(adapters)}
    # Every step must find the state in the same places, or it compiles again. The optimiser's counters go everywhere.
    places = jax.tree.map(lambda x: x.sharding if x.ndim or not model.mesh else NamedSharding(model.mesh, P()), state)
    state = jax.device_put(state, places)
    if done := saves.latest_step() or 0:
        say(f"Resuming after step {done}.")
        with reading(saves, done):
            state = saves.restore(done, args=ocp.args.StandardRestore(state))

    # The frozen weights go in and do not come out, so they are never copied.
    @jax.jit(out_shardings=(places, None, None))
    def step(state: State, frozen: nnx.State, batch: dict[str, np.ndarray]) -> tuple[State, jax.Array, jax.Array]:
        def loss_of(adapters: nnx.State) -> jax.Array:
            return nnx.merge(graph, adapters, frozen).loss(**batch, balance=balance, remat=True)

        loss, gradients = jax.value_and_grad(loss_of)(state["adapters"])
        updates, moments = optimizer.update(gradients, state["optimizer"])
        state = {"adapters": optax.apply_updates(state["adapters"], updates), "optimizer": moments}
        return state, loss, optax.tree.norm(gradients)

    for number, rows in enumerate(batches[done:], done + 1):
        started = time.perf_counter()
        state, *figures = step(state, frozen, as_arrays(rows, args.length, args.batch))
        loss, norm = map(float, figures)
        seconds = time.perf_counter() - started
        say(f"step {number}/{len(batches)}: loss {loss:.4f}, gradient {norm:.3g}, {seconds:.3f} s")
        if not math.isfinite(loss + norm):
            raise dsv2.Error(f"Step {number} is not finite, and was not saved. Try a lower --learning-rate.")
        if number % args.save_every == 0 or number == len(batches):
            saves.save(number, args=ocp.args.StandardSave(state), custom_metadata=settings)
    nnx.update(model, state["adapters"])


def main(arguments: list[str] | None = None) -> None:
    args = parse_arguments(arguments)
    checkpoint = open_checkpoint(args.model)  # Its small files, so that a mistake shows before the weights load.
    tokenizer = Tokenizer.from_assets(checkpoint.assets, args.tokenizer, args.chat_template)
    examples = read_examples(args.data, tokenizer, args.length, args.skip_long)
    if (highest := max(max(example.token_ids) for example in examples)) >= checkpoint.config.vocab_size:
        raise dsv2.Error(f"The tokenizer gives the id {highest}, which {checkpoint.name} lacks.")
    batches = plan_batches(examples, args.length, args.batch, args.epochs, args.seed)
    settings = settings_of(args, examples)
    say(f"Tuning {checkpoint.name} on {len(examples)} examples, in {len(batches)} steps. The first one compiles.")

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    folder, handler = args.output.resolve() / "checkpoints", ocp.StandardCheckpointHandler()
    with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as saves:
        if done := saves.latest_step():
            check_same_run(saves, done, settings)
        check_can_save(args.output / "adapter", "peft", overwrite=bool(done))
        model = checkpoint.load(dtype=args.dtype, quantize=args.quantize, mesh=args.mesh)
        dsv2.add_lora(model, args.targets, rank=args.rank, alpha=args.alpha, rngs=nnx.Rngs(args.seed))
        train(model, batches, saves, settings, args)
    dsv2.save(model, args.output / "adapter", format="peft", overwrite=True)
    print(args.output / "adapter")


if __name__ == "__main__":
    try:
        main()
    except (dsv2.Error, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes from the last save.")
        sys.exit(130)
