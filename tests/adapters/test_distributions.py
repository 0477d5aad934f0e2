import pytest
import torch
from torch import distributions as d

import pinproto

X = torch.tensor([0.25, 0.75])


def squashed():
    steps = [d.AffineTransform(X, X, cache_size=1), d.ExpTransform().inv.inv, d.TanhTransform()]
    return d.TransformedDistribution(d.Normal(-X, X / 9), [d.ComposeTransform(steps)])


EXAMPLES = {
    "normal": lambda: d.Independent(d.Normal(X, X), 1),
    "categorical": lambda: d.Categorical(logits=X),
    "uniform": lambda: d.Uniform(X, X + 1),
    "multivariate": lambda: d.MultivariateNormal(X, torch.eye(2)),
    "mixture": lambda: d.MixtureSameFamily(d.Categorical(X), d.Normal(X, X)),
    "inverse": lambda: d.TransformedDistribution(d.Normal(X, X), d.AffineTransform(X, X).inv),
    "squashed": squashed,
}


@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_conforms(make, conforms):
    conforms(make(), caches=["_inv", "_cached_x_y"])


@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_a_used_distribution_gives_the_same_probabilities(make):
    source = make()
    value = source.sample()
    expected = source.log_prob(value)  # fills the caches
    moved = pinproto.to(source, "cpu", dtype=torch.double)
    actual = moved.log_prob(pinproto.to(value, "cpu", dtype=torch.double))
    assert actual.dtype == torch.double and torch.allclose(actual.float(), expected, atol=1e-3)


def test_an_inverse_follows_the_moved_transform():
    source = d.AffineTransform(X, X)
    assert source.inv(X).is_cpu and pinproto.to(source, "meta").inv(X.to("meta")).is_meta
