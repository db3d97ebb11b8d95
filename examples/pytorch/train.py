"""Train a PyTorch model with the surrogate as its loss."""

import torch

from sdss_fast.torch import surrogate_loss

if __name__ == "__main__":
    torch.manual_seed(0)
    history = torch.randn(20_000, 3)
    treatments = torch.randint(3, (20_000,))
    optimal = history.abs().argmax(dim=1)
    weights = ((treatments == optimal).float() - 0.3) * 3  # (outcome - baseline) / propensity
    model = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    # At equal scores, J is 2^-(K - 1) times the mean weight. `scale` keeps the loss near 1 for any K.
    scale = 2.0 ** (3 - 1)
    for _ in range(300):
        optimizer.zero_grad()
        loss = surrogate_loss([model(history)], [treatments], weights, scale=scale).asinh()
        loss.backward()
        optimizer.step()
    agreement = (model(history).argmax(dim=1) == optimal).float().mean()
    print(f"agreement with the best rule: {agreement:.3f}")
