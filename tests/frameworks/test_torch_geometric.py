"""pinproto's loader takes the place of PyG's, which discards `collate_fn`."""

import pytest
import torch

import pinproto

from ..support import slots

pyg = pytest.importorskip("torch_geometric")

from pinproto.frameworks.torch_geometric import Collate  # noqa: E402


@pytest.mark.parametrize("follow_batch", [None, ["x"]])
def test_the_recipe_gives_the_losses_of_pygs_loader(follow_batch):
    graphs = [
        pyg.data.Data(torch.rand(nodes, 64), torch.randint(nodes, (2, 300)), y=torch.rand(1))
        for nodes in range(100, 106)
    ]

    def losses(loader):
        torch.manual_seed(0)
        model = pyg.nn.GCNConv(64, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            for batch in loader:
                assert type(loader) is not pinproto.DataLoader or slots()
                scores = model(batch.x, batch.edge_index)
                pooled = pyg.nn.global_mean_pool(scores, batch.batch).squeeze(1)
                (loss := (pooled - batch.y).square().mean()).backward()
                optimizer.step()
                yield loss.item(), sorted(batch.keys()), len(batch.to_data_list())

    options = {"batch_size": 2, "shuffle": True, "num_workers": 2}
    collate = follow_batch and Collate(follow_batch)
    ours = pinproto.DataLoader(graphs, collate_fn=collate, **options)
    stock = pyg.loader.DataLoader(graphs, follow_batch=follow_batch, **options)
    assert list(losses(ours)) == list(losses(stock))
    assert ours.stats().fast_path
