"""graphed.py STEPS: train a ResNet-50 whose whole step is under torch.cuda.graph."""

import sys

import torch
import torchvision

torch.manual_seed(0)
model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
images = torch.randn(128, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
labels = torch.randint(1000, (128,), device="cuda")


def step():
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        torch.cuda.synchronize()
        step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = step()
for _ in range(int(sys.argv[1])):
    graph.replay()
    last = loss.item()
print("answer", last.hex())
