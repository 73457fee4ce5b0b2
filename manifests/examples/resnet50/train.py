"""ResNet-50 with mixed precision, on a folder of images such as ImageNet's, or on random ones."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import horovod.torch as hvd
import torch
import torchvision
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder with one folder of images for each class")
parser.add_argument("--model", type=Path, help="where to save it")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
args = parser.parse_args()

hvd.init()
on_gpu = torch.cuda.is_available()
device = torch.device("cuda", hvd.local_rank()) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True


def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if args.data is None:
        noise = (
            torch.randn(args.batch_size, 3, 224, 224, device=device),
            torch.randint(1000, [args.batch_size]),
        )
        yield from [noise] * args.steps
        return
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    augment = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        normalize,
    ]
    images = torchvision.datasets.ImageFolder(args.data, transforms.Compose(augment))
    sampler: DistributedSampler[int] = DistributedSampler(images, hvd.size(), hvd.rank())
    for epoch in range(args.steps):
        sampler.set_epoch(epoch)
        yield from DataLoader(images, args.batch_size, sampler=sampler, num_workers=6, pin_memory=on_gpu)


model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4), model.named_parameters()
)
peak = 0.1 * args.batch_size * hvd.size() / 256
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, peak, args.steps, pct_start=0.05, cycle_momentum=False
)
scaler = torch.GradScaler(device.type, enabled=on_gpu)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

reported_step, reported_at = 0, time.monotonic()
for step, (images, labels) in zip(range(1, args.steps + 1), batches(), strict=False):
    optimizer.zero_grad()
    with torch.autocast(device.type, enabled=on_gpu):
        scores = model(images.to(device, non_blocking=True, memory_format=torch.channels_last))
        loss = torch.nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    if hvd.rank() == 0 and (step % 50 == 0 or step == args.steps):
        value, now = loss.item(), time.monotonic()
        rate = (step - reported_step) * args.batch_size * hvd.size() / (now - reported_at)
        print(f"step {step}: loss {value:.3f}, {rate:.0f} images a second on {hvd.size()} ranks")
        reported_step, reported_at = step, now

if hvd.rank() == 0 and args.model:
    torch.save(model.state_dict(), args.model)
