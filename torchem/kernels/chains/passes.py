"""The compiled entry points: serial passes over a range of jobs, each one model on one sequence."""

import math

from ..cpu.cache import entry
from ..cpu.passes import Array
from ..cpu.simd import inlined, lanes, narrow_zero, pointer, wide_zero
from .chain import BY_SEQUENCE, BY_STEP
from .messages import (
    LOG_FAINT,
    TINY,
    add_best_columns,
    combine,
    encode,
    gather,
    highest,
    load_matrix,
    log_product,
    product,
    sweep,
)

PREPARE, FORWARD, BACKWARD, COMBINE, FILTER = (1 << bit for bit in range(5))


@inlined
def matrix_index(model: int, sequence: int, offsets: Array, varies: int) -> int:
    """Of a sequence's first matrix."""
    if varies == BY_STEP:
        return model * offsets[-1] + offsets[sequence]
    return model * (len(offsets) - 1) + sequence if varies == BY_SEQUENCE else model


@entry()
def infer(
    first_job: int, last_job: int, scores: Array, by_model: int, by_state: int, by_step: int,
    k: int, kp: int, initial: Array, transitions: Array, offsets: Array, varies: int,
    buffers: Array, work: Array, totals: Array, phases: int, part: int, parts: int, weight: Array,
    least: float, states: Array, pairs: Array,
) -> None:  # fmt: skip
    """Run some phases. PREPARE and COMBINE take one of `parts` equal stretches of each sequence."""
    densities, forward = pointer(buffers[0]), pointer(buffers[1])
    backward, matrix = pointer(buffers[-1]), pointer(work)
    transposed, rest = matrix + 2 * kp * kp, matrix + 4 * kp * kp
    stride, loaded, log_scale, n_all = k * k * (varies == BY_STEP), -1, 0.0, offsets[-1]
    for job in range(first_job, last_job):
        model, sequence = divmod(job, len(offsets) - 1)
        start, n = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        begin, end = n * part // parts, n * (part + 1) // parts
        index = matrix_index(model, sequence, offsets, varies)
        source, own = (
            pointer(transitions) + index * k * k,
            pointer(states) + (model * k * n_all + start),
        )
        if index != loaded and not stride:
            loaded, log_scale = index, load_matrix(source, False, k, kp, matrix)
            if phases & BACKWARD:
                load_matrix(source, True, k, kp, transposed)
        if phases & PREPARE:
            read = pointer(scores) + (model * by_model + (start + begin) * by_step)
            gather(read, by_state, by_step, end - begin, k, kp, densities + begin * kp)
            peaks = 0.0
            for t in range(begin, end):
                peaks += encode(densities + t * kp, kp, LOG_FAINT)
            totals[job] += peaks
        if phases & FORWARD:
            gather(pointer(initial) + job * k, 1, 0, 1, k, kp, forward)
            totals[job] += encode(forward, kp, math.log(TINY))
            for j in range(k, kp):
                forward[j] = 1.0
            totals[job] += sweep(
                densities, forward, kp, n, k, kp, source + stride, stride, matrix, log_scale, rest
            )
        if phases & BACKWARD:
            last = (n - 1) * kp
            for j in range(kp):
                backward[last + j] = 1.0
            sweep(
                densities + last, backward + last, -kp, n, k, kp, source + (n - 1) * stride,
                -stride, transposed, 0.0, rest,
            )  # fmt: skip
        if phases & COMBINE:
            combine(
                densities, forward, backward, begin, end, k, kp, source, stride, matrix,
                weight[job], least, own, n_all, pointer(pairs) + index * k * k, rest,
            )  # fmt: skip
        for t in range(n if phases & FILTER else 0):
            density, message, logs = densities + t * kp, forward + t * kp, rest + kp
            mass, _, has_logs = product(density, message, message, False, kp, rest, logs)
            if not has_logs:
                log_product(density, message, message, False, kp, logs)
            log_mass = math.log(mass)
            for j in range(k):
                own[j * n_all + t] = logs[j] - log_mass


@entry()
def decode(
    first_job: int, last_job: int, scores: Array, by_model: int, by_state: int, by_step: int,
    k: int, kp: int, initial: Array, transitions: Array, offsets: Array, varies: int,
    buffers: Array, work: Array, totals: Array, maximize: bool, paths: Array,
) -> None:  # fmt: skip
    """Trace back the best path. Without `maximize`, the scores already are forward messages."""
    messages, matrix = pointer(buffers), pointer(work)
    narrow, wide = narrow_zero(matrix), wide_zero(matrix)
    stride, loaded, whole = k * k * (varies == BY_STEP), -1, kp & -lanes(wide)
    for job in range(first_job, last_job):
        model, sequence = divmod(job, len(offsets) - 1)
        start, n = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        index = matrix_index(model, sequence, offsets, varies)
        source = pointer(transitions) + index * k * k
        gather(
            pointer(scores) + (model * by_model + start * by_step),
            by_state,
            by_step,
            n,
            k,
            kp,
            messages,
        )
        if maximize:
            for j in range(k):
                messages[j] += initial[job * k + j]
            for t in range(1, n):
                if index != loaded or stride:
                    gather(source + t * stride, 1, k, k, k, kp, matrix)
                    loaded = index
                row = messages + t * kp
                add_best_columns(row + -kp, matrix, k, kp, row, 0, whole, wide)
                add_best_columns(row + -kp, matrix, k, kp, row, whole, kp, narrow)
        totals[job], state = highest(messages + (n - 1) * kp, kp), 0
        for t in range(n - 1, -1, -1):
            column, best = source + ((t + 1) * stride + state), -math.inf
            for i in range(k):
                value = messages[t * kp + i] + (column[i * k] if t < n - 1 else 0.0)
                if value > best:
                    best, state = value, i
                elif value != value:
                    totals[job] = value
            paths[model * offsets[-1] + start + t] = state
