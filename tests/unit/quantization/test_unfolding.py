import torch
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.quantization.graph import trace_model
from plantcompress.quantization.unfolding import unfold_parameters


@torch.no_grad()
def test_unfolded_network_computes_the_trained_graph_and_keeps_its_statistics():
    torch.manual_seed(0)
    network = nn.Sequential(
        *[nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()],
        *[nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()],
        *[nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)],
    )
    images = torch.randn(8, 3, 16, 16)
    network(images)  # Updates the running statistics.
    network[1].weight.uniform_(-2, 2)
    model = create_model("leafnet", ["a", "b"], image_size=16).update(network.eval())
    original_logits = network(images)
    graph = trace_model(model)
    for parameter in graph.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))

    unfolded = unfold_parameters(model, dict(graph.named_parameters()))

    torch.testing.assert_close(unfolded(images), graph(images))
    assert not torch.allclose(unfolded(images), original_logits, atol=0.01)
    assert torch.equal(network(images), original_logits)
    assert torch.equal(unfolded[1].running_var, network[1].running_var)
    assert torch.equal(unfolded[1].weight, network[1].weight)
