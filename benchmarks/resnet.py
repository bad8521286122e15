"""resnet.py STEPS wait|fed: train a ResNet-50, on a batch that the host makes for each step or only once."""

import sys
import time

import torch
import torchvision

model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
steps = int(sys.argv[1])


def load_batch():
    images = torch.stack([torch.rand(3, 224, 224).sub_(0.45).div_(0.22) for _ in range(128)])
    return images.cuda().to(memory_format=torch.channels_last), torch.randint(1000, (128,)).cuda()


def step(x, y):
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


torch.set_num_threads(1)
batch = load_batch()
step(*batch)
step(*batch)
torch.cuda.synchronize()
begin = time.time()
for _ in range(steps):
    if sys.argv[2] == "wait":
        batch = load_batch()
    step(*batch).item()
print("loop", begin, time.time())
