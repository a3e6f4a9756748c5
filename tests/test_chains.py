"""Every backend of `torchem.functional` against enumeration and the torch path."""

import itertools
from importlib.util import find_spec

import pytest
import torch
from test_kernels import TRITON_DEVICE
from torch.testing import assert_close

from torchem import functional

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is only for Linux")
BACKENDS = ["torch", "numba", pytest.param("triton", marks=[pytest.mark.gpu, needs_triton])]
SHAPES = {
    "fixed": lambda b, t: (),
    "sequence": lambda b, t: (b, 1),
    "time": lambda b, t: (t - 1,),
    "both": lambda b, t: (b, t - 1),
}


def problem(b, t, k, form, spread, dtype=torch.float64):
    """Terms that differ by `spread` nats, some of them -inf, with one path still possible."""
    shapes = (b, k), (*SHAPES[form](b, t), k, k), (b, t, k)
    terms = [spread * torch.randn(shape, dtype=dtype) for shape in shapes]
    for term in terms if spread > 1 else []:
        term[..., 1:].masked_fill_(torch.rand_like(term[..., 1:]) < 0.2, -torch.inf)
    lengths = torch.randint(1, t + 1, (b,)).index_fill(0, torch.tensor(0), t)
    terms[2][torch.arange(t) >= lengths[:, None]] = torch.nan
    return [term.requires_grad_() for term in terms], lengths


def call(function, terms, lengths, backend):
    device = TRITON_DEVICE if backend == "triton" else "cpu"
    results = function(*(term.to(device) for term in terms), lengths, backend=backend)
    return [result.cpu() for result in results]


def all_paths(initial, transition, scores, lengths):
    (b, t, k), found = scores.shape, []
    for own, matrices, rows, n in zip(initial, transition.expand(b, t - 1, k, k), scores, lengths):
        paths = torch.tensor(list(itertools.product(range(k), repeat=n)))
        moves = matrices[torch.arange(n - 1), paths[:, :-1], paths[:, 1:]].sum(1)
        found.append((own[paths[:, 0]] + moves + rows[torch.arange(n), paths].sum(1), paths))
    return found


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spread", [1, 100, 2000])
@pytest.mark.parametrize("form", SHAPES)
def test_equal_to_enumeration(form, spread, backend):
    terms, lengths = problem(4, 5, 3, form, spread)
    enumerated = all_paths(*terms, lengths)
    expected, upstream = (
        torch.stack([scores.logsumexp(0) for scores, _ in enumerated]),
        torch.randn(4),
    )
    total, states, pairs = call(functional.forward_backward, terms, lengths, backend)
    assert_close(total, expected)
    assert_close(
        [pairs, states], list(torch.autograd.grad(expected.sum(), terms[1:], retain_graph=True))
    )
    assert_close(
        *(
            torch.autograd.grad(t @ upstream.double(), terms, retain_graph=True)
            for t in (total, expected)
        )
    )
    best, path = call(functional.viterbi, terms, lengths, backend)
    peaks = torch.stack([scores.max() for scores, _ in enumerated])
    assert_close(
        (best, torch.autograd.grad(best.sum(), terms)),
        (peaks, torch.autograd.grad(peaks.sum(), terms)),
    )
    for own, (scores, paths), n in zip(path, enumerated, lengths):
        assert own.tolist() == paths[scores.argmax()].tolist() + [-1] * (5 - n)


@pytest.mark.parametrize(
    ("spread", "dtype"), [(1, torch.float32), (30, torch.float64), (500, torch.float32)]
)
@pytest.mark.parametrize(
    ("b", "t", "k", "form"),
    [
        (1, 1, 1, "fixed"),
        (9, 150, 2, "both"),
        (1, 10_000, 5, "fixed"),
        (1, 2200, 21, "time"),
        (30, 70, 37, "sequence"),
    ],
)
def test_the_cpu_kernels_equal_torch(b, t, k, form, dtype, spread, two_threads):
    terms, lengths = problem(b, t, k, form, spread, dtype)
    with torch.no_grad():
        for function in (functional.forward_backward, functional.viterbi):
            found, expected = (call(function, terms, lengths, name) for name in ("numba", "torch"))
            assert_close(found, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fixed", "both"])
@needs_triton
def test_triton_in_segments(form):
    terms, lengths = problem(2, 70, 2, form, 30)
    with torch.no_grad():
        for function in (functional.forward_backward, functional.viterbi):
            assert_close(*(call(function, terms, lengths, name) for name in ("triton", "numba")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_paths_and_impossible_sequences(backend):
    alternating, scores = (1 - torch.eye(2)).log(), torch.zeros(3, 6, 2)
    scores[1, 2:4, 0], scores[2, 3, 1] = -torch.inf, torch.nan
    terms = torch.zeros(2), alternating, scores
    best, path = call(functional.viterbi, terms, None, backend)
    total, states, _ = call(functional.forward_backward, terms, None, backend)
    assert path[0].diff().abs().min() == 1 and best[0] == 0
    assert best[1] == total[1] == -torch.inf and not states[1].any()
    assert best[2].isnan() and total[2].isnan()


@pytest.mark.parametrize("form", ["fixed", "both"])
def test_second_derivatives_and_function_transforms(form):
    terms, lengths = problem(2, 4, 2, form, 1)
    terms[2] = terms[2].detach().nan_to_num(0.0).requires_grad_()
    assert torch.autograd.gradcheck(lambda *own: functional.forward_backward(*own, lengths), terms)
    assert torch.autograd.gradgradcheck(
        lambda *own: functional.log_likelihood(*own, lengths), terms
    )
    found = torch.func.grad(lambda s: functional.log_likelihood(*terms[:2], s, lengths).sum())(
        terms[2]
    )
    assert_close(found, functional.forward_backward(*terms, lengths).states)
