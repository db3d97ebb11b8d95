"""The surrogate loss as a PyTorch operator."""

import numpy as np
import pytest

import sdss_fast as sf
from fuzz.kernels.inputs import assert_close
from sdss_fast.kernels import scores as score_kernels
from tests.support.objectives import make_objective_arguments

torch = pytest.importorskip("torch")
from sdss_fast import torch as sdss_torch  # noqa: E402


def make_tensors(row_count=40):
    """Return the scores, treatments, weights and eligibility masks of two stages."""
    arguments = make_objective_arguments(
        row_count,
        feature_counts=(3, 4),
        stage_weights=True,
        skipped_decisions=True,
        eligibility=True,
    )
    scores = [torch.tensor(history, requires_grad=True) for history in arguments["histories"]]
    treatments = [torch.tensor(codes) for codes in arguments["treatments"]]
    weights = torch.tensor(arguments["weights"])
    eligible = [None, torch.tensor(arguments["eligible"][1])]
    return scores, treatments, weights, eligible


@pytest.mark.parametrize("surrogate", ["product", "softmax"])
def test_operator_passes_gradcheck_and_opcheck(surrogate):
    scores, treatments, weights, eligible = make_tensors()

    def compute_scaled_loss(*stage_scores):
        return 3 * sdss_torch.surrogate_loss(stage_scores, treatments, weights, eligible, surrogate)

    assert torch.autograd.gradcheck(compute_scaled_loss, scores)
    results = torch.library.opcheck(
        sdss_torch.compute_surrogate, (scores, treatments, weights, eligible, surrogate, 1.0)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_loss_matches_reference(is_compiled, tmp_path, monkeypatch):
    # A change to an operator does not invalidate PyTorch's cache of compiled graphs.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    scores, treatments, weights, _ = make_tensors()

    def compute_loss(first_scores, second_scores):
        column_major_scores = first_scores.T.contiguous().T
        return sdss_torch.surrogate_loss([column_major_scores, second_scores], treatments, weights)

    loss_function = torch.compile(compute_loss, fullgraph=True) if is_compiled else compute_loss
    loss = loss_function(*scores)
    loss.backward()
    expected, expected_gradients = sf.reference.surrogate_value_and_grad(
        [tensor.detach().numpy() for tensor in scores], treatments, weights.numpy()
    )
    assert_close(-loss.item(), expected, 1e-10)
    assert_close(-scores[0].grad.numpy(), expected_gradients[0], 1e-10)


def test_tensors_are_not_copied(monkeypatch):
    scores, treatments, weights, eligible = make_tensors()
    run_score_pass = score_kernels.run_score_pass
    address_tables = []

    def record_addresses(address_table, *arguments):
        address_tables.append(address_table)
        return run_score_pass(address_table, *arguments)

    monkeypatch.setattr(score_kernels, "run_score_pass", record_addresses)
    sdss_torch.surrogate_loss(scores, treatments, weights, eligible)
    addresses = [tensor.data_ptr() for tensor in (*scores, *treatments, weights, eligible[1])]
    assert np.isin(addresses, address_tables[0]).all()


def test_non_cpu_tensor_raises():
    scores, treatments, weights, _ = make_tensors()
    with pytest.raises(ValueError, match="runs on the CPU, but a tensor is on meta"):
        sdss_torch.surrogate_loss([tensor.to("meta") for tensor in scores], treatments, weights)
