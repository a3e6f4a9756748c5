"""The CPU's inner loops, with the states in the lanes and `kp` of them after padding.

Values are *coded*: one that is large enough to multiply is stored as it is, and a smaller one as
its logarithm, which is negative. Most steps then need no exp or log, and none underflows.
"""

import math
from typing import Any

from ..cpu.simd import (
    Pointer,
    add_to,
    exp,
    inlined,
    inner,
    lanes,
    lanes_above,
    largest,
    load,
    log,
    narrow_zero,
    store,
    total,
    where_greater,
    wide_zero,
)

# Below these, a message and a density are coded, and a transition is left to the exact sum. What
# the plain products then miss is under 1e-30 of a message, and none of them is denormal.
TINY, LOG_FAINT, LOG_RARE = 1e-60, -345.0, -207.0
# Steps whose pairs of states are added as one matrix product.
STAGE = 32
# Steps that are read from each state's scores at a time.
_RUN = 16
_LOWEST = -1e300


@inlined
def plain(value: Any) -> Any:
    return where_greater(value, 0.0, value, 0.0)


@inlined
def logged(value: Any) -> Any:
    return where_greater(value, 0.0, log(value), value)


@inlined
def highest(values: Pointer, n: int) -> float:
    zero = narrow_zero(values)
    peak = load(values, zero)
    for j in range(lanes(zero), n, lanes(zero)):
        value = load(values + j, zero)
        peak = where_greater(value, peak, value, peak)
    return largest(peak)


@inlined
def encode(row: Pointer, kp: int, least: float) -> float:
    """Code logs, in place, relative to the highest. Returns that, or NaN if one of them is."""
    zero, peak = narrow_zero(row), highest(row, kp)
    check = zero
    for j in range(0, kp, lanes(zero)):
        value = load(row + j, zero) - max(peak, _LOWEST)
        linear = exp(value)
        check += linear
        store(row + j, where_greater(value, least, linear, value))
    return peak + 0.0 * total(check)


@inner
def gather(
    scores: Pointer, by_state: int, by_step: int, n: int, k: int, kp: int, out: Pointer
) -> None:
    """Rows of `kp` float64 numbers, padded with -inf, from an array of any strides."""
    for begin in range(0, n, _RUN):
        end = min(begin + _RUN, n)
        for j in range(k):
            for t in range(begin, end):
                out[t * kp + j] = scores[j * by_state + t * by_step]
        for j in range(k, kp):
            for t in range(begin, end):
                out[t * kp + j] = -math.inf


@inner
def load_matrix(source: Pointer, transposed: bool, k: int, kp: int, matrix: Pointer) -> float:
    """Its values, and then their logs, relative to the highest. Returns the log of that."""
    logs, zero = matrix + kp * kp, narrow_zero(matrix)
    gather(source, k if transposed else 1, 1 if transposed else k, k, k, kp, logs)
    peak = max(highest(logs, k * kp), _LOWEST)
    check = zero
    for j in range(0, k * kp, lanes(zero)):
        value = load(logs + j, zero) - peak
        linear = exp(value)
        check += linear
        store(logs + j, value)
        store(matrix + j, where_greater(value, LOG_RARE, linear, 0.0))
    for i in range(k):
        for j in range(k, kp):  # so that the padding never looks tiny
            matrix[i * kp + j] = 1.0
    return peak + 0.0 * total(check)


@inner
def log_product(
    density: Pointer, a: Pointer, b: Pointer, both: bool, kp: int, logs: Pointer
) -> None:
    zero = narrow_zero(logs)
    for j in range(0, kp, lanes(zero)):
        value = logged(load(density + j, zero)) + logged(load(a + j, zero))
        store(logs + j, value + logged(load(b + j, zero)) if both else value)


@inner
def exact_product(
    density: Pointer, a: Pointer, b: Pointer, both: bool, kp: int, out: Pointer, logs: Pointer
) -> tuple[float, float]:
    log_product(density, a, b, both, kp, logs)
    zero, shift = narrow_zero(out), highest(logs, kp)
    mass = zero
    for j in range(0, kp, lanes(zero)):
        value = load(logs + j, zero) - max(shift, _LOWEST)
        term = where_greater(value, LOG_FAINT, exp(value), 0.0)
        store(logs + j, value)
        store(out + j, term)
        mass += term
    return max(total(mass), 1.0), shift


@inlined
def product(
    density: Pointer, a: Pointer, b: Pointer, both: bool, kp: int, out: Pointer, logs: Pointer
) -> tuple[float, float, bool]:
    """A density times message a, and if `both` message b, over exp(shift).

    Returns the sum, the shift, and whether `logs` was filled too.
    """
    zero = narrow_zero(out)
    mass, coded = zero, 0
    for j in range(0, kp, lanes(zero)):
        value, term = load(a + j, zero), plain(load(density + j, zero))
        coded |= lanes_above(zero - value, 0.0)
        if both:
            other = load(b + j, zero)
            coded |= lanes_above(zero - other, 0.0)
            term *= other
        term *= value
        store(out + j, term)
        mass += term
    summed = total(mass)
    if coded == 0 and summed > 0:
        return summed, 0.0, False
    summed, shift = exact_product(density, a, b, both, kp, out, logs)
    return summed, shift, True


@inlined
def times_columns(
    vector: Pointer, matrix: Pointer, k: int, kp: int, factor: float, out: Pointer, begin: int,
    end: int, zero: Any,
) -> int:  # fmt: skip
    """Some columns of `factor * vector @ matrix`. Returns nonzero if any is tiny."""
    tiny = 0
    for j in range(begin, end, lanes(zero)):
        even = odd = zero
        for i in range(0, k - 1, 2):
            even += load(matrix + (i * kp + j), zero) * vector[i]
            odd += load(matrix + (i * kp + kp + j), zero) * vector[i + 1]
        if k & 1:
            even += load(matrix + ((k - 1) * kp + j), zero) * vector[k - 1]
        result = (even + odd) * factor
        store(out + j, result)
        tiny |= lanes_above(zero - result, -TINY)
    return tiny


@inner
def mend(
    logs: Pointer, log_matrix: Pointer, k: int, kp: int, log_mass: float, out: Pointer
) -> None:
    """Replace the tiny entries of a new message by their exact logs."""
    zero = narrow_zero(out)
    for j in range(0, kp, lanes(zero)):
        rough = load(out + j, zero)
        if not lanes_above(zero - rough, -TINY):
            continue
        peak = zero + _LOWEST
        for i in range(k):
            term = load(log_matrix + (i * kp + j), zero) + logs[i]
            peak = where_greater(term, peak, term, peak)
        # The other lanes then find no term worth an exp.
        peak, mass = where_greater(zero - rough, -TINY, peak, -_LOWEST), zero
        for i in range(k):
            term = load(log_matrix + (i * kp + j), zero) + logs[i] - peak
            if lanes_above(term, -40.0):
                mass += exp(term)
        exact = where_greater(mass, 0.5, peak + log(mass) - log_mass, -math.inf)
        store(out + j, where_greater(zero - rough, -TINY, exact, rough))


@inner
def sweep(
    densities: Pointer, messages: Pointer, stride: int, n: int, k: int, kp: int, source: Pointer,
    source_stride: int, matrix: Pointer, log_scale: float, work: Pointer,
) -> float:  # fmt: skip
    """Fill each message from the one before it. Returns the log of the mass that gets through.

    A negative stride runs backward. `matrix` is ready, unless it varies by step.
    """
    narrow, wide, logs = narrow_zero(work), wide_zero(work), work + kp
    whole, through, log_through = kp & -lanes(wide), 1.0, 0.0
    for t in range(n):
        density, message = densities + t * stride, messages + t * stride
        mass, shift, has_logs = product(density, message, message, False, kp, work, logs)
        through, log_through = through * mass, log_through + shift
        if not 1e-200 < through < 1e200:
            through, log_through = 1.0, log_through + math.log(through)
        if t == n - 1:
            break
        if source_stride:
            log_scale = load_matrix(source + t * source_stride, stride < 0, k, kp, matrix)
        log_through += log_scale
        factor, out = 1.0 / mass, message + stride
        tiny = times_columns(work, matrix, k, kp, factor, out, 0, whole, wide)
        tiny |= times_columns(work, matrix, k, kp, factor, out, whole, kp, narrow)
        if tiny:
            if not has_logs:
                log_product(density, message, message, False, kp, logs)
            mend(logs, matrix + kp * kp, k, kp, math.log(mass), out)
    return log_through + math.log(through)


@inner
def add_outer_products(
    left: Pointer, right: Pointer, n: int, kp: int, k: int, out: Pointer
) -> None:
    zero = narrow_zero(out)
    for i in range(0, k, 4):
        for j in range(0, kp, lanes(zero)):
            s0 = s1 = s2 = s3 = zero
            for t in range(n):
                z, w = load(right + (t * kp + j), zero), left + (t * kp + i)
                s0, s1, s2, s3 = s0 + z * w[0], s1 + z * w[1], s2 + z * w[2], s3 + z * w[3]
            target = out + (i * kp + j)
            add_to(target, s0)
            add_to(target + kp, s1)
            add_to(target + 2 * kp, s2)
            add_to(target + 3 * kp, s3)


@inner
def add_rare_pairs(
    logs: Pointer, log_mass: float, log_matrix: Pointer, message: Pointer, posterior: Pointer,
    factor: float, k: int, kp: int, pairs: Pointer,
) -> None:  # fmt: skip
    """The transitions into states that seemed all but impossible, yet were taken."""
    for j in range(k):
        if message[j] < 0 and posterior[j] > 1e-30:
            for i in range(k):
                share = math.exp(logs[i] - log_mass + log_matrix[i * kp + j] - message[j])
                pairs[i * k + j] += share * posterior[j] * factor


@inner
def combine(
    densities: Pointer, forward: Pointer, backward: Pointer, begin: int, end: int, k: int, kp: int,
    source: Pointer, source_stride: int, matrix: Pointer, weight: float, least: float,
    states: Pointer, by_state: int, pairs: Pointer, work: Pointer,
) -> None:  # fmt: skip
    """Write the weighted posterior of steps `begin` to `end`, and add the pairs that lead in."""
    zero, logs, posterior = narrow_zero(work), work + kp, work
    left = work + 2 * kp
    right, sums = left + STAGE * kp, left + 2 * STAGE * kp
    staged = 0
    for t in range(begin, end):
        density, message = densities + t * kp, forward + t * kp
        mass, _, coded = product(density, message, backward + t * kp, True, kp, posterior, logs)
        for j in range(k):
            share = posterior[j] * (1.0 / mass)
            states[j * by_state + t] = share * weight if share > least else 0.0
        if t == 0:
            continue
        if source_stride:
            load_matrix(source + t * source_stride, False, k, kp, matrix)
        earlier, before, target = density + -kp, message + -kp, pairs + t * source_stride
        own, _, has_logs = product(earlier, before, before, False, kp, left + staged * kp, logs)
        for j in range(0, kp, lanes(zero)):
            reached = load(message + j, zero)
            ratio = load(posterior + j, zero) * (weight / (mass * own)) / reached
            store(right + (staged * kp + j), where_greater(reached, 0.0, ratio, 0.0))
        if coded:
            if not has_logs:
                log_product(earlier, before, before, False, kp, logs)
            add_rare_pairs(
                logs, math.log(own), matrix + kp * kp, message, posterior, weight / mass, k, kp,
                target,
            )  # fmt: skip
        staged += 1
        if staged == STAGE or source_stride or t == end - 1:
            add_outer_products(left, right, staged, kp, k, sums)
            staged = 0
        if source_stride or t == end - 1:
            for i in range(k):
                for j in range(k):
                    target[i * k + j] += sums[i * kp + j] * matrix[i * kp + j]
                    sums[i * kp + j] = 0.0


@inner
def add_best_columns(
    previous: Pointer, log_matrix: Pointer, k: int, kp: int, out: Pointer, begin: int, end: int,
    zero: Any,
) -> None:  # fmt: skip
    for j in range(begin, end, lanes(zero)):
        best = other = zero - math.inf
        for i in range(0, k, 2):
            h = min(i + 1, k - 1)
            a = load(log_matrix + (i * kp + j), zero) + previous[i]
            b = load(log_matrix + (h * kp + j), zero) + previous[h]
            best, other = where_greater(a, best, a, best), where_greater(b, other, b, other)
        add_to(out + j, where_greater(other, best, other, best))
