"""Fits the constants in jaxpad/_native/rates.py to this CPU. Run nothing beside it.

It draws layers at random, so they are not the benchmark's, and times many ways to cut each into
tasks. It fits to two thirds of the layers. The rest show whether the new constants are better.
"""

import argparse
import collections
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

import jaxpad
from jaxpad._native import blocking, convolution, cycles, library
from jaxpad._native.blocking import Choice
from jaxpad._native.rates import BY_LEVEL, Rates
from jaxpad._plan.convolution import Convolution, forward_windows
from jaxpad._plan.layout import Layout

Shape = tuple[int, ...]
ROUNDS, GUESSES = 5, 8
CACHE_BYTES = 64e6  # In a model, a layer's weights have left the cache since its last call.
CYCLES_OF_A_CALL = 1e5
STIFFNESS = 0.25  # It keeps a constant that the timings say little about where it was.


@dataclass
class Trial:
    job: cycles.Job
    choices: list[Choice]
    seconds: np.ndarray

    def estimates(self, rates: Rates) -> np.ndarray:
        job, places = replace(self.job, rates=rates), collections.defaultdict(list)
        for place, choice in enumerate(self.choices):
            places[choice.kernel, choice.forms].append(place)
        estimates = np.zeros(len(self.choices))
        for (kernel, forms), own in places.items():
            options = cycles.Blocking(*np.array([self.choices[i].blocking for i in own], float).T)
            cost = getattr(cycles, kernel)(job, options, forms)
            estimates[own] = cycles.whole_job(job, options, cost, os.cpu_count() or 1)
        return estimates + CYCLES_OF_A_CALL

    def errors(self, rates: Rates) -> np.ndarray:
        """Only the order of a layer's choices matters, so its mean error does not count."""
        errors = np.log(self.estimates(rates) / self.seconds)
        return errors - errors.mean()

    def loss(self, rates: Rates) -> float:
        """The time of the choice that these rates make, over that of the best."""
        return self.seconds[self.estimates(rates).argmin()] / self.seconds.min()


def draw_layer(rng: np.random.Generator) -> tuple[Convolution, Shape, Shape]:
    """Its plan, its input's shape and its kernel's."""
    widths = [3, 16, 24, 40, 64, 80, 128, 160, 256, 320, 512, 768, 1280]
    while True:
        rank, size = int(rng.choice([1, 2, 2, 2, 2, 3])), int(rng.choice([1, 1, 3, 3, 3, 4, 5, 7]))
        inputs, outputs = map(int, rng.choice(widths, 2))
        groups = inputs if size > 1 and rng.random() < 0.08 else 1
        length = int(np.exp(rng.uniform(*np.log([(100, 20000), (5, 150), (5, 40)][rank - 1]))))
        items, stride = int(rng.choice([1, 1, 3, 6])), int(rng.choice([1, 1, 1, 2]))
        channels_first = rng.random() < 0.15
        item = (inputs, *[length] * rank) if channels_first else (*[length] * rank, inputs)
        shape = (items, *item)
        kernel = (*[size] * rank, inputs // groups, outputs if groups == 1 else inputs)
        products = items * math.ceil(length / stride) ** rank * math.prod(kernel)
        is_typical = 3e7 < products < 4e8 or (groups > 1 and 2e6 < products < 1e8)
        if is_typical and math.prod(kernel) < 4e6 and math.prod(shape) < 4e6:
            layout = Layout(shape, rank, channels_first)
            windows = forward_windows(layout, kernel[:rank], stride, "SAME", "constant", 1)
            return Convolution(windows, groups, True, None, False), shape, kernel


def compile_with(choose: Callable[..., Any], run: Callable[..., Any], *arrays: Any) -> Any:
    with mock.patch.object(blocking, "choose", choose):
        return jax.jit(lambda *arrays: run(*arrays)).lower(*arrays).compile()


def plausible_choices(job: cycles.Job, rng: np.random.Generator) -> list[Choice]:
    """What the planner would choose if its constants were somewhat different."""
    found = sorted(blocking.choices(job))[:3]
    for _ in range(GUESSES):
        guess = np.array(job.rates) * np.exp(rng.normal(0, 0.9, len(job.rates)))
        found.append(min(blocking.choices(replace(job, rates=Rates(*guess)))))
    return list(dict.fromkeys(choice._replace(cycles=0) for choice in found))


def time_layer(rng: np.random.Generator) -> Trial:
    plan, fine, kernel = draw_layer(rng)
    coarse = plan.grid_shape(fine, kernel, is_fine=False)
    function, shapes = [
        (convolution.conv, (fine, kernel)),
        (convolution.conv, (fine, kernel)),
        (convolution.conv_transpose, (coarse, kernel)),
        (convolution.conv_kernel_gradient, (coarse, fine)),
    ][rng.integers(4)]
    first, second = (jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)
    copies = min(math.ceil(CACHE_BYTES / second.nbytes), 60) if shapes[1] == kernel else 1
    seconds_in_turn = itertools.cycle([second + 0 for _ in range(copies)])

    def run(a: jax.Array, b: jax.Array) -> jax.Array:
        return function(a, b, None, None, plan)  # type: ignore[operator]

    with mock.patch.object(blocking, "choose", wraps=blocking.choose) as choose:
        jax.eval_shape(run, first, second)
    (job,) = choose.call_args.args
    choices = plausible_choices(job, rng)
    programs = [compile_with(mock.Mock(return_value=c), run, first, second) for c in choices]

    def one_round() -> Iterator[float]:
        for program in programs:
            start = time.perf_counter()
            program(first, next(seconds_in_turn)).block_until_ready()
            yield time.perf_counter() - start

    return Trial(job, choices, np.min([list(one_round()) for _ in range(ROUNDS)], axis=0))


def fit(trials: list[Trial], old: Rates) -> Rates:
    def rates(changes: np.ndarray) -> Rates:
        return Rates(*np.array(old) * np.exp(changes))

    def errors(changes: np.ndarray) -> np.ndarray:
        return np.concatenate([STIFFNESS * changes, *(t.errors(rates(changes)) for t in trials)])

    best = least_squares(errors, np.zeros(len(old)), loss="soft_l1", f_scale=0.15, ftol=1e-3)
    return Rates(*(float(f"{rate:.2g}") for rate in rates(best.x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=210)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not library.is_ready():
        raise SystemExit(jaxpad.explain_cpu_kernels())
    rng, old = np.random.default_rng(arguments.seed), BY_LEVEL[jaxpad.cpu_kernels()]
    trials = [time_layer(rng) for _ in tqdm(range(arguments.layers), disable=None)]
    new = fit([trial for i, trial in enumerate(trials) if i % 3], old)
    print(f"For {jaxpad.cpu_kernels()}: {new}")
    for name, rates in ("old", old), ("new", new):
        losses = np.array([trial.loss(rates) for trial in trials[::3]])
        print(
            f"On the other layers, the {name} constants take {np.exp(np.log(losses).mean()):.3f} "
            f"times as long as the best choice on average, and at worst {losses.max():.2f}."
        )


if __name__ == "__main__":
    main()
