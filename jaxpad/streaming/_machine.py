"""The state of a stream, and the pure function that advances it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._accelerate.rewrite import Rewriter
from jaxpad._arrays.axes import keep
from jaxpad._arrays.checks import report_outside
from jaxpad._native import library
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.derivatives import Arrays, differentiated_as
from jaxpad._program.meshes import must_be_passed, on_each_shard
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Node, Shape, Track, ancestors
from jaxpad.streaming._demands import evaluate
from jaxpad.streaming._ends import Ends
from jaxpad.streaming._limits import Limits
from jaxpad.streaming._moment import FAR, Frames, Moment
from jaxpad.streaming._reading import batch_dim
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._schedule import Schedule
from jaxpad.streaming._state import FORMAT, State, ends_of, fingerprint_of, names_of
from jaxpad.streaming._steps.base import Step, Want
from jaxpad.streaming._timeline import Timeline

_MOST_PERIODS = 2**31 - 1

_LAYERS = "conv_general_dilated", "dot_general", "jaxpad_conv", "jaxpad_conv_transpose"
_MANY_WEIGHTS = 2**16  # Packing fewer would save less in a step than it costs to compile.
_MOST_WEIGHTS = 2**28  # In all. The program holds a copy of them.


class Output(NamedTuple):
    state: State
    ys: list[jax.Array]
    valid: list[jax.Array]


def _weights_to_pack(timeline: Timeline) -> dict[Node, jax.Array]:
    """The constants of fixed kernels. The step closes over them, so they are packed only once."""
    layers = (step.node for step in timeline.steps if step.node.name in _LAYERS)
    kernels = (layer.inputs[1] for layer in layers if layer.inputs[1].is_known)
    large = [k for k in kernels if k.dtype == np.float32 and math.prod(k.shape) >= _MANY_WEIGHTS]
    nodes = [node for node in ancestors(large) if node.name == "constant" and node.shape]
    if jax.default_backend() != "cpu" or not library.is_ready():
        return {}
    if sum(math.prod(node.shape) for node in nodes) > _MOST_WEIGHTS:
        return {}
    with calls.eagerly():
        weights = {node: jnp.asarray(node.value) for node in nodes}
    return {node: value for node, value in weights.items() if not must_be_passed(value)}


class Machine:
    def __init__(self, timeline: Timeline, limits: Limits, held_back: int, mark: str = "") -> None:
        """The `limits` may be those of another reading. The `mark` ends its fingerprint."""
        self.timeline, self.limits, self.schedule = timeline, limits, Schedule(timeline, held_back)
        self.ends = ends_of(timeline.steps)
        self.names, self.fingerprint = names_of(self.schedule), fingerprint_of(self.schedule) + mark
        # How many frames each of the ends comes nearer in a period.
        self._each = np.array([[int(e.rate * timeline.period) for e in self.ends]], np.int32)
        self._weights = _weights_to_pack(timeline)
        constants = (s.node for s in timeline.steps if s.node.name == "constant" and not s.axes)
        self.constants = [
            node
            for node in constants
            if node.shape or not node.is_known or must_be_passed(node.value)
            if node not in self._weights
        ]
        # As arguments, XLA does not copy the other arrays that `f` closes over into its program.
        with calls.eagerly():
            self.values = [jnp.asarray(n.value) if n.is_known else n.value for n in self.constants]
        signal = timeline.probes.signals[0]
        self._batch_dim = batch_dim(signal.ndim, timeline.probes.dims[0])
        is_single = self._batch_dim is not None and signal.shape[self._batch_dim] == 1
        self.batch: Shape = (timeline.items,) if timeline.items else (1,) * is_single
        self._has_masks_from_data = any(s.is_live and s.node.dtype == bool for s in timeline.steps)
        self._jitted = jax.jit(self._advance_on_any_mesh)

    @functools.cached_property
    def table(self) -> Ends:
        """It takes more traces, so it is made only for a stream that is told of an end."""
        is_ours = self.limits.timeline is self.timeline
        return (
            self.limits.table if is_ours else Ends(Samples(self.timeline, self.timeline.probes), [])
        )

    def state_types(self) -> State:
        items = self.timeline.items
        kept = {
            self.names[key]: jax.ShapeDtypeStruct(
                (items, *k.shape) if items and not k.track else k.shape, k.dtype
            )
            for key, k in self.schedule.kept.items()
        }
        types: Any = {
            "format": {self.fingerprint: jax.ShapeDtypeStruct(self.batch, np.int32)},
            "seen": jax.ShapeDtypeStruct(self.batch, np.int32),
            "ends": jax.ShapeDtypeStruct((*self.batch, len(self.ends)), np.int32),
            "spoiled": jax.ShapeDtypeStruct(self.batch, np.bool_),
        }
        return types | {"kept": kept}

    def initial_state(self, signal: Any) -> State:
        """On an explicit mesh, it is split as the batch of `signal` is."""
        state = jax.tree.map(lambda t: np.zeros(t.shape, t.dtype), self.state_types())
        state["format"][self.fingerprint] += FORMAT
        state["ends"] += FAR
        if (shardings := self._shardings(signal)) is None:
            return jax.device_put(state)
        return jax.device_put(state, shardings.state)

    def advance(
        self,
        state: State,
        signals: Sequence[ArrayLike],
        others: Sequence[ArrayLike],
        sizes: Sequence[ArrayLike] | None,
    ) -> Output:
        return self._jitted(state, signals, others, self.values, sizes)

    def has_ended(self, state: State) -> np.ndarray:
        return np.asarray(state["ends"])[..., 0] < FAR

    def is_finished(self, state: Any) -> Any:
        """For each item, whether all its frames have been given out."""
        is_done = [
            state["ends"][..., self.ends.index(result.ends[0])] <= -self.schedule.delays[result][0]
            for result in self.timeline.results
        ]
        return functools.reduce(lambda a, b: a & b, is_done)

    def _shardings(self, signal: Any) -> Output | None:
        sharding = (
            signal.sharding
            if isinstance(signal, jax.ShapeDtypeStruct)
            else jax.typeof(signal).sharding
        )
        if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.explicit_axes:
            return None
        mesh = signal.sharding.mesh if not isinstance(signal, jax.core.Tracer) else sharding.mesh
        spec = (*sharding.spec, None, None)
        names = spec[self._batch_dim or 0] if self.timeline.items else None

        def split(track: Track | None) -> Any:
            before = [None] * track.dim if track else []
            is_whole = names is None or (track and track.outer > 1)
            return jax.NamedSharding(mesh, jax.P() if is_whole else jax.P(*before, names))

        state = jax.tree.map(lambda _: split(None), self.state_types())
        state["kept"] = {self.names[key]: split(k.track) for key, k in self.schedule.kept.items()}
        results = self.timeline.results
        return Output(state, [split(r.node.track) for r in results], [split(None)] * len(results))

    def _advance_on_any_mesh(self, state: State, signals: Sequence[Any], *arguments: Any) -> Output:
        careful, plain = (
            partial(
                Rewriter().call, partial(on_each_shard, partial(self._advance, is_differentiated))
            )
            for is_differentiated in (True, False)
        )
        advance = partial(differentiated_as, careful, plain)
        if (shardings := self._shardings(signals[0])) is None:
            return advance(state, signals, *arguments)
        mesh = jax.typeof(signals[0]).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                advance, axes=mesh.explicit_axes, out_sharding=shardings
            )
            return automatic(state, signals, *arguments)

    def _advance(
        self,
        is_differentiated: bool,
        state: State,
        signals: Arrays,
        others: Arrays,
        constants: Arrays,
        sizes: Arrays | None,
    ) -> Output:
        timeline, schedule, period = self.timeline, self.schedule, self.timeline.period
        frames = max(x.shape[dim] for x, dim in zip(signals, timeline.probes.dims))
        seen, spoiled = state["seen"].reshape(-1), state["spoiled"].reshape(-1)
        ends = state["ends"].reshape(len(seen), -1)
        is_running, size = ends[:, 0] == FAR, jnp.asarray(frames)
        if sizes is not None:
            size, is_wrong = self._size([own.reshape(-1) for own in sizes], frames)
            # Without the branch, XLA would compile all of this again into the mask of each layer.
            ends, is_refused = lax.cond(
                (is_running & (size < frames)).any(),
                lambda: self._ends_after(size, frames, seen, ends),
                lambda: (ends, jnp.zeros_like(is_running)),
            )
            spoiled |= (is_running & is_wrong) | is_refused
        if longest := self.limits.longest:
            spoiled |= is_running & (self._length(seen, size) > longest.length)

        given = dict(zip([*timeline.arguments, *self.constants], [*signals, *others, *constants]))
        given |= self._weights
        old = {key: state["kept"][name] for key, name in self.names.items()}
        columns = {end: column for column, end in enumerate(self.ends)}
        now = Moment(
            timeline.items,
            period,
            seen,
            ends,
            columns,
            given,
            old,
            is_differentiated,
            self._has_masks_from_data,
        )
        demands = schedule.demands(frames)
        read = evaluate(now, demands)
        can_spoil = sizes is not None or bool(now.faults or self.limits.longest)
        spoiled = functools.reduce(jnp.logical_or, now.faults, spoiled)
        if can_spoil:
            report_outside(spoiled.astype(jnp.int32), 1)

        ys, valid = [], []
        for result in timeline.results:
            spans = demands[result].fresh or ()
            is_real = now.is_real(result.ends[0], spans[0])
            y, is_wrong = read(Want(result, spans)), is_real & spoiled[:, None]
            mark = Frames(np.nan if _has_nan(result) else 0)
            ys.append(now.keep(~is_wrong, y, result.node, result.axes[0].dim, mark).array)
            is_valid = is_real if _has_nan(result) else is_real & ~is_wrong
            valid.append(is_valid.reshape(*self.batch, -1))
        periods = frames // period
        ends = keep(ends < FAR, jnp.maximum(ends - self._each * periods, -FAR), FAR)
        state = State(
            format=state["format"],
            seen=(jnp.minimum(seen, _MOST_PERIODS - periods) + periods).reshape(self.batch),
            ends=ends.reshape(*self.batch, -1),
            spoiled=spoiled.reshape(self.batch),
            kept={name: now.new[key] for key, name in self.names.items()},
        )
        return Output(state, ys, valid)

    def _size(self, sizes: Arrays, frames: int) -> tuple[jax.Array, jax.Array]:
        """That of the fastest signal, and whether it is wrong. `sizes` has it, or each one's."""
        rates = self.timeline.probes.rates
        size = sizes[rates.index(max(rates))] if len(sizes) > 1 else sizes[0]
        is_wrong = (size < 0) | (size > frames)
        for own, rate in zip(sizes, rates) if len(sizes) > 1 else ():
            is_wrong |= own != -(-size * rate.numerator // rate.denominator)
        return keep(~is_wrong, size, frames), is_wrong

    def _ends_after(
        self, size: jax.Array, frames: int, seen: jax.Array, ends: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Also which items cannot end there."""
        table, period = self.table, self.timeline.period
        remainder = (seen % (table.cycle // period) * period + size) % table.cycle
        offsets = jnp.asarray(table.offsets(self.ends), jnp.int32)[remainder]
        found = (size // period)[:, None] * self._each + offsets
        is_empty = (seen == 0) & (size == 0)
        stops = (ends[:, 0] == FAR) & (size < frames)
        is_refused = stops & ~is_empty & ~jnp.asarray(table.is_allowed)[remainder]
        if shortest := self.limits.shortest:
            is_refused |= stops & ~is_empty & (self._length(seen, size) < shortest.length)
        ends = jnp.where(stops[:, None], keep(~is_empty[:, None], found, -FAR), ends)
        return ends, is_refused

    def _length(self, seen: jax.Array, size: jax.Array) -> jax.Array:
        """That of each signal with `size` more frames. It stops growing far past any limit."""
        return jnp.minimum(seen, FAR // self.timeline.period) * self.timeline.period + size

    @property
    def is_checked(self) -> bool:
        """Whether an eager step must look for a spoiled item, which then waits for the device."""
        return bool(self.limits.longest) or not all(map(_has_nan, self.timeline.results))

    def check_step(self, before: State, after: State, sizes: int | np.ndarray) -> None:
        """Raises if a step that took so many frames has spoiled an item."""
        is_new = np.asarray(after["spoiled"]) & ~np.asarray(before["spoiled"])
        if is_new.any():
            lengths = np.asarray(before["seen"], np.int64) * self.timeline.period + sizes
            self.limits.check_reach(int(lengths[is_new].max()))
            raise ArgumentValueError(
                "the signal is shorter than a border that f copies from it, or longer than a table "
                "that f cuts to its length; call f on the whole signal"
            )


def _has_nan(result: Step) -> bool:
    return jnp.issubdtype(result.node.dtype, jnp.inexact)
