"""The model: embeddings, layers of attention and experts, and the output head."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.batch import Batch
from dsv2.model.cache import PAGE_SIZE, Cache, Pages, cache_format, empty_pages, row_major
from dsv2.model.capture import Recorder
from dsv2.model.decoder import DecoderLayer, Hidden, rematerialised, through_layers, traced_once_a_kind
from dsv2.model.display import model_html
from dsv2.model.edits import Edit, Edits
from dsv2.model.layers import Embedding, Init, Linear, RMSNorm, has_foreign_module, is_stock, project
from dsv2.model.looping import ENDED, Draw, decode_loop
from dsv2.model.losses import LossTerms, imbalance, is_balanced, token_logprobs, token_weights
from dsv2.model.module import Module
from dsv2.model.packing import Packing, check_range, integers, is_tracing, known, whole_number
from dsv2.model.planning import plan_prefill, route_for
from dsv2.model.sharding import (
    COLUMN_PARALLEL,
    by_sequence,
    check_mesh,
    gathered,
    keep_cpu_hosts_alike,
    parse_mesh,
    placement,
    replicate,
)
from dsv2.model.step import DECODE, Cells, Plan, Step, TokenLayout
from dsv2_kernels.cache_format import cache_dtype_of
from dsv2_kernels.routing import MAX_CONTEXT_CHUNK, RouteChoice, RoutePolicy

if TYPE_CHECKING:
    from dsv2.text import Assets


class _CallOptions(TypedDict, total=False):
    """Not in `__call__`'s signature, since Flax's `vmap` and `remat` refuse a function with keyword-only arguments."""

    segment_ids: ArrayLike | None
    embeddings: ArrayLike | None
    remat: bool


class Model(Module):
    """DeepSeek-V2 or a descendant, with random weights; `dsv2.load` gives one with a checkpoint's.

    Attributes are named as the checkpoint names them. `mesh` shards the weights. `route` sets how a sparse model
    prefills: "mqa", "masked", "dense", or the file of a measured table.
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        rngs: nnx.Rngs | None,
        mesh: Mesh | str | None = None,
        route: str | Path | RoutePolicy | None = None,
    ) -> None:
        if not isinstance(config, Config):
            raise Error(f"config must be a dsv2.Config, not {type(config).__name__}; dsv2.load takes a name or folder")
        if not isinstance(rngs, nnx.Rngs | None):
            raise Error(f"rngs must be like nnx.Rngs(0), not {type(rngs).__name__}")
        self.config, self.dtype = config, _float_type(dtype)
        self.mesh, self.route = parse_mesh(mesh), RoutePolicy.parse(route)
        self.assets: Assets | None = None
        if self.mesh is not None:
            check_mesh(config, self.mesh)
            keep_cpu_hosts_alike()
        init = Init(self.dtype, rngs, self.mesh)
        hidden, vocabulary, tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
        # Small embeddings would drown in what the layers add, and random routers would send all tokens one way.
        self.embed_tokens = Embedding(hidden, vocabulary, init, std=None if tied else 1.0)
        self.layers = nnx.List([DecoderLayer(config, layer, init) for layer in range(config.num_hidden_layers)])
        self.norm = RMSNorm(hidden, config.rms_norm_eps, init)
        self.lm_head = nnx.data(None if tied else Linear(hidden, vocabulary, init, COLUMN_PARALLEL, "float32"))

    def __call__(
        self, tokens: ArrayLike | None = None, mask: ArrayLike | None = None, **options: Unpack[_CallOptions]
    ) -> Float[Array, "batch length vocab"]:
        """Float32 logits for tokens [batch, length], or for `embeddings` [batch, length, hidden] in their place.

        `mask` is false at padding, which may lie on either side. `segment_ids` numbers the documents that share a row,
        with 0 at padding, and each is computed as if alone. With `remat`, a backward pass runs each layer again, and
        so keeps only the layers' inputs.
        """
        return self.capture(tokens, (), mask=mask, **options)[0]

    def capture(
        self,
        tokens: ArrayLike | None,
        names: str | Iterable[str],
        *,
        layers: Iterable[int] | None = None,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        remat: bool = False,
    ) -> tuple[Float[Array, "batch length vocab"], dict[str, dict[int, Array]]]:
        """The logits, and `seen[name][layer]`, an array [batch, length, ...], for each chosen layer that has it.

        "hidden" is a layer's output; "attention" its weights [..., heads, position]; "router_logits", "experts" and
        "expert_weights" its router's logits and choices; "top_k" the positions that the indexer chose, -1 for none.
        """
        if tokens is not None and embeddings is not None:
            raise Error("embeddings take the place of tokens: give one of them, not both")
        batch = Batch.of(self.config, tokens, mask, segment_ids, embeddings)
        record = Recorder.of(names, layers, len(self.layers))
        return by_sequence(partial(_capture, record=record, remat=remat), self, self.mesh, batch)

    def logprobs(
        self,
        tokens: ArrayLike,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        remat: bool = False,
    ) -> Float[Array, "batch length"]:
        """Each token's log-probability after those before it; 0 for a document's first token, and for padding.

        Neither pass holds all the logits. With `embeddings` as the inputs, `tokens` are only the targets.
        """
        batch = Batch.of(self.config, integers(tokens, "tokens", ("batch", "length")), mask, segment_ids, embeddings)
        return by_sequence(partial(_loss_terms, balanced=False, remat=remat), self, self.mesh, batch).logprobs

    def loss(
        self,
        tokens: ArrayLike,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        balance: float = 0.0,
        remat: bool = False,
    ) -> Float[Array, ""]:
        """The mean of `-logprobs` over the tokens that follow another, plus `balance` times DeepSeek's balance loss.

        `weights` [batch, length] says how much predicting each token counts: a mask of an assistant's tokens, say.
        The balance loss is the sum over layers of the mean over documents, and DeepSeek-V2's factor is 0.001.
        """
        batch = Batch.of(self.config, integers(tokens, "tokens", ("batch", "length")), mask, segment_ids, embeddings)
        counts = gathered(self.mesh, token_weights(weights, batch))
        balanced = is_balanced(balance, self.config)
        terms = by_sequence(partial(_loss_terms, balanced=balanced, remat=remat), self, self.mesh, batch)
        return terms.cross_entropy(counts) + balance * terms.balance_loss()

    def with_edits(self, *edits: Edit) -> "Model":
        """A model that shares this one's weights and makes these edits, after any that this one makes."""
        for edit in edits:
            if not isinstance(edit, Edit):
                raise Error(f"with_edits takes a dsv2.Edit as each argument, not {type(edit).__name__}")
            edit.check(self.config)
        edited = nnx.clone(self, variables=False)
        for index, layer in enumerate(self.layers):
            new = [edit for edit in edits if edit.layer == index]
            if not isinstance(layer, DecoderLayer) and new:
                raise Error(f"cannot edit layer {index}, which has been replaced by a {type(layer).__name__}")
            if isinstance(layer, DecoderLayer) and (own := [*(layer.edits.items if layer.edits else ()), *new]):
                edited.layers[index] = nnx.clone(layer, variables=False)  # The same layer may stand in two places.
                edited.layers[index].edits = Edits(own)
        return edited

    def new_cache(self, batch: int, length: int, cache_dtype: str | None = None) -> Cache:
        """An empty cache for `batch` sequences of up to `length` tokens each. "fp8" rounds the latents to 8 bits."""
        batch, length = whole_number(batch, "batch"), whole_number(length, "length")
        if batch < 1 or length < 1:
            raise Error(f"a cache needs a positive batch and length, not {batch} and {length}")
        if length > (limit := self.config.max_position_embeddings):
            raise Error(f"a length of {length} tokens is more than this model's context of {limit}")
        count, where = batch * -(-length // PAGE_SIZE), placement(self.mesh)
        table = jnp.arange(count, dtype=jnp.int32, device=where).reshape(batch, -1)
        return Cache(new_pages(self, count, cache_dtype), table, _no_lengths(batch, where), length)

    def prefill(self, tokens: ArrayLike, lengths: ArrayLike, cache: Cache) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Appends the first `lengths[b]` of `tokens[b]` to each sequence, and gives the logits after the last."""
        tokens, lengths = integers(tokens, "tokens", ("batch", "length")), integers(lengths, "lengths", ("batch",))
        tokens, lengths = gathered(self.mesh, (tokens, lengths))
        batch, length = tokens.shape
        if len(lengths) != batch:
            raise Error(f"there are {len(lengths)} lengths for {batch} sequences of tokens")
        check_range(lengths, "lengths", 0, length)
        _check_cache(self, cache, batch)
        empty = is_tracing() and (held := known(cache.lengths)) is not None and not held.any()
        chunk = 0 if empty else min(batch * cache.capacity, max(batch * length, 4096), MAX_CONTEXT_CHUNK)
        plan = plan_prefill(
            self, batch=batch, query_bucket=length, context_chunk=chunk, query_len=length, sequence_len=cache.capacity
        )
        step, cache = _append(cache, lengths, self._known(tokens, jnp.arange(length) < lengths[:, None]), plan)
        real = jnp.arange(length) < step.query_lens[:, None]
        if batch > 1 and has_foreign_module(self):  # It may look for a token where the batch has it.
            layout = TokenLayout.padded(step, real, self.config)
            hidden, pages = _append_rows(self, (tokens * real).ravel(), layout, cache.pages, Recorder())
            last = jnp.arange(batch) * length + step.query_lens - 1
        else:
            hidden, pages = forward(self, Packing(real).pack_ids(tokens), step, cache.pages)
            last = jnp.cumsum(step.query_lens) - 1
        return self._next_logits(hidden[last], step), replace(cache, pages=pages)

    def decode(self, tokens: ArrayLike, cache: Cache) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Appends one token to each sequence, and gives the logits after it."""
        tokens = gathered(self.mesh, integers(tokens, "tokens", ("batch",)))
        _check_cache(self, cache, len(tokens))
        running = jnp.ones_like(tokens, bool)
        if self.mesh is not None:
            return self._decode(tokens, running, cache)
        # XLA would keep activations in the logits' buffer, and patch a GPU's whole graph whenever that moves, as it
        # does at every call. This puts the buffer in use from the start.
        blank = jnp.full((len(tokens), self.config.vocab_size), jnp.nan, jnp.float32)
        ids, blank = jax.lax.optimization_barrier((tokens, blank))
        return self._decode(ids, running, cache, blank)

    def decode_steps(
        self,
        tokens: ArrayLike,
        cache: Cache,
        steps: int,
        draw: Draw | None = None,
        stop_tokens: ArrayLike | Collection[int] = (),
    ) -> tuple[Int[Array, "batch steps"], Cache]:
        """Appends `tokens` and draws the next ones, `steps` times over, without leaving the device.

        `draw(logits, positions)` gives an id for each sequence; by default, the likeliest. The last ones drawn are not
        appended: pass them to the next call. A sequence ends at a stop token, at a full cache, at an id outside the
        vocabulary, or at logits that are NaN, +inf or all -inf. From then on it draws -1 and is left as it is, also in
        a call given that stop token or -1.
        """
        tokens = gathered(self.mesh, integers(tokens, "tokens", ("batch",)))
        _check_cache(self, cache, len(tokens))
        check_range(tokens, "token ids", ENDED, self.config.vocab_size - 1)
        return decode_loop(self._decode, tokens, cache, steps, draw, stop_tokens)

    def prefill_route(self, batch: int, length: int) -> RouteChoice:
        """The route that `model(tokens)` takes here for tokens of that shape, and the reason."""
        return route_for(self, batch, length, 0, length, length)

    def _repr_html_(self) -> str:
        return model_html(self, self.config, self.dtype, self.mesh)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"Model({self.config.model_type}, {self.dtype}, {len(self.layers)} layers)")

    def _decode(
        self, tokens: Int[Array, " batch"], running: Bool[Array, " batch"], cache: Cache, blank: ArrayLike = jnp.nan
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        valid = self._known(tokens[:, None], running[:, None])
        step, cache = _append(cache, running.astype(jnp.int32), valid, DECODE)
        hidden, pages = forward(self, tokens * (valid & running), step, cache.pages)
        return self._next_logits(hidden, step, blank), replace(cache, pages=pages)

    def _next_logits(
        self, last: Float[Array, "batch hidden"], step: Step, blank: ArrayLike = jnp.nan
    ) -> Float[Array, "batch vocab"]:
        logits = head(self, last)  # A user's head may have any width.
        # XLA may give the result either operand's buffer. With `blank` first, it takes that one.
        return jnp.where(step.query_lens[:, None] <= 0, blank if jnp.shape(blank) == logits.shape else jnp.nan, logits)

    def _known(self, tokens: Int[Array, "batch length"], real: Array) -> Bool[Array, " batch"]:
        """The sequences whose ids are all in the vocabulary. Another's NaN rows would spread to its neighbours."""
        ids = jnp.where(real, tokens, 0)
        check_range(ids, "token ids", 0, self.config.vocab_size - 1)
        return ((ids >= 0) & (ids < self.config.vocab_size)).all(-1)


def _capture(model: Model, batch: Batch, record: Recorder, remat: bool) -> tuple[Array, dict[str, dict[int, Array]]]:
    record = replace(record, seen={name: {} for name in record.seen})
    hidden, valid = _read(model, batch, record, remat), batch.valid(model.config.vocab_size)
    real = batch.real & valid[:, None]

    def as_batch(rows: Array) -> Array:
        """With 0 at the padding, or -1 if the values are indices."""
        blank = -1 if jnp.issubdtype(rows.dtype, jnp.integer) else 0
        kept = jnp.where(real.reshape(-1, *[1] * (rows.ndim - 1)), rows, blank)
        return kept.reshape(*real.shape, *rows.shape[1:])

    logits = jnp.where(valid[:, None, None], as_batch(head(model, hidden)), jnp.nan)
    return logits, jax.tree.map(as_batch, dict(record.seen))


def _loss_terms(model: Model, batch: Batch, balanced: bool, remat: bool) -> LossTerms:
    config = model.config
    record = Recorder.of(("router_logits", "experts"), None if balanced else (), len(model.layers))
    logprobs = token_logprobs(partial(head, model), _read(model, batch, record, remat), batch, config.vocab_size)
    logits, experts = record.seen["router_logits"], record.seen["experts"]
    layers = (imbalance(logits[layer], experts[layer], config.router, batch) for layer in logits)
    return LossTerms(
        logprobs=jnp.where(batch.valid(config.vocab_size)[:, None], logprobs, jnp.nan),
        predicted=batch.previous >= 0,
        imbalance=sum(layers, jnp.zeros_like(batch.rows, jnp.float32)),
        documents=batch.starts.sum(-1),
    )


def _read(model: Model, batch: Batch, record: Recorder, remat: bool) -> Hidden:
    """The last hidden states of whole sequences. Rows stay in the batch's order, so that a user's modules see that."""
    if not isinstance(remat, bool):
        raise Error(f"remat must be True or False, and under jit a static argument, not {type(remat).__name__}")
    config, real, (count, length) = model.config, batch.real, batch.real.shape
    cache = model.new_cache(count, length)
    # A sequence within the top k would skip the indexer, unless its choices are wanted.
    longest = max(length, config.indexer.topk + 1) if config.indexer and "top_k" in record.seen else length
    plan = plan_prefill(
        model, batch=count, query_bucket=length, context_chunk=0, query_len=length, sequence_len=longest
    )
    step = Step(real.sum(-1, dtype=jnp.int32), cache.lengths, cache.page_table, plan)
    layout = TokenLayout.padded(step, real, config, None if batch.segment_ids is None else batch.starts)
    cells = Cells(batch.rows[layout.sequences], jnp.arange(real.size) % length, batch.size, length)
    layout = replace(layout, cells=cells, packing=layout.packing if batch.may_have_padding else None)
    if batch.embeddings is None:
        x = model.embed_tokens(batch.ids(config.vocab_size).ravel())
    else:
        x = jnp.where(real[..., None], batch.embeddings, 0).astype(model.dtype).reshape(real.size, -1)
    return _run_layers(model, x, layout, cache.pages, record, remat)[0]


def _no_lengths(batch: int, where: NamedSharding | None) -> Int[Array, " batch"]:
    """Known even under `jit`, so that a prefill in the same program can leave out attention to cached tokens."""
    if where is not None or not jax.sharding.get_abstract_mesh().empty:
        return jnp.zeros(batch, jnp.int32, device=where)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.zeros(batch, np.int32))


def _check_cache(model: Model, cache: Cache, batch: int) -> None:
    if not isinstance(cache, Cache):
        raise Error(f"cache must come from model.new_cache(batch, length), and is {type(cache).__name__}")
    if batch != len(cache.lengths):
        raise Error(f"the cache holds {len(cache.lengths)} sequences, but tokens has {batch}")
    rows = cache.pages[0].latents
    if cache_dtype_of(rows) and rows.shape[-1] != (own := cache_format(model.config, model.dtype, "fp8").stored_width):
        raise Error(f"the cache was made for another model or dtype: its rows have {rows.shape[-1]} bytes, not {own}")


def _append(cache: Cache, new: Int[Array, " batch"], valid: Bool[Array, " batch"], plan: Plan) -> tuple[Step, Cache]:
    """The step that adds `new` tokens to each sequence, and the cache with the lengths that it leaves."""
    lengths = jnp.where(valid, cache.lengths + new, cache.capacity + 1)
    check_range(lengths, "the sequences' lengths in this cache", 0, cache.capacity)
    # A compiled step cannot raise: a sequence too long or with an unknown id is left out for good, with NaN logits.
    fits = lengths <= cache.capacity
    return Step(new * fits, cache.lengths * fits, cache.page_table, plan), replace(cache, lengths=lengths)


def _float_type(dtype: DTypeLike) -> jnp.dtype:
    for allowed in map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)):
        if dtype is not None and allowed == dtype:
            return allowed
    raise Error(f"dtype must be bfloat16, float16 or float32, not {dtype!r}")


def abstract_model(
    config: Config, dtype: DTypeLike, mesh: Mesh | str | None = None, route: str | Path | RoutePolicy | None = None
) -> Model:
    """A model whose weights are only shapes, each with its place on the mesh."""
    return Model(config, dtype=dtype, rngs=None, mesh=mesh, route=route)


def new_pages(model: Model, count: int, cache_dtype: str | None = None) -> Pages:
    return empty_pages(model.config, count, model.dtype, model.mesh, cache_dtype)


def forward(
    model: Model, tokens: Int[Array, " tokens"], step: Step, pages: Pages, record: Recorder | None = None
) -> tuple[Float[Array, "tokens hidden"], Pages]:
    """One step through every layer: the hidden states before the final norm, and the cache with the new rows."""
    return _append_rows(model, tokens, TokenLayout.of(step, len(tokens), model.config), pages, record or Recorder())


def _append_rows(
    model: Model, tokens: Int[Array, " tokens"], layout: TokenLayout, pages: Pages, record: Recorder
) -> tuple[Hidden, Pages]:
    cells = Cells(layout.sequences, layout.positions, len(layout.step.query_lens), None)
    x, layout = model.embed_tokens(tokens), replace(layout, cells=cells)
    if record.seen:
        x, pages = _run_layers(model, x, layout, pages, record, remat=False)
    else:
        x, pages = through_layers(traced_once_a_kind(model.layers), x, layout, pages)
    return x, row_major(pages, model.mesh)


def _run_layers(
    model: Model, x: Hidden, layout: TokenLayout, pages: Pages, record: Recorder, remat: bool
) -> tuple[Hidden, Pages]:
    calls = (partial(rematerialised, layer) if remat else layer for layer in model.layers)
    layers = [partial(call, record=replace(record, layer=index)) for index, call in enumerate(calls)]
    return through_layers(layers, x, layout, pages)


def head(model: Model, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
    if model.lm_head is None and not is_stock(model.embed_tokens):
        raise Error("embed_tokens is also this model's output head: to replace it, set lm_head, say to the original")
    output = model.embed_tokens if model.lm_head is None else model.lm_head
    return replicate(model.mesh, project(hidden, output, norm=model.norm, dtype=jnp.float32)[0])
