"""An expert's own script: warm up a linear head, then fine-tune all of a DINOv2 in PyTorch.

usage: expert_fine_tune.py TABLE.csv HUB_NAME SIZE [EPOCHS]
"""

import csv
import json
import os
import sys

import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2
from transformers import AutoModel, get_cosine_schedule_with_warmup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE, WORKER_COUNT = 32, min(os.cpu_count(), 8) if DEVICE == "cuda" else 0
HEAD_EPOCHS, HEAD_RATE = 20, 1e-3
PEAK_RATE, LAYER_DECAY, WEIGHT_DECAY = 5e-5, 0.85, 0.05
# Emulated bfloat16 is about eight times slower than float32.
HAS_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
NORMALIZE = (
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
)


class ImageDataset(torch.utils.data.Dataset):
    def __init__(self, examples, transforms):
        self.examples, self.transform = examples, v2.Compose([*transforms, *NORMALIZE])

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        path, label = self.examples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def create_loader(examples, transforms, shuffle=False):
    options = {"num_workers": WORKER_COUNT, "persistent_workers": True, "pin_memory": True} if WORKER_COUNT else {}
    return torch.utils.data.DataLoader(ImageDataset(examples, transforms), BATCH_SIZE, shuffle, **options)


def embed_images(backbone, images):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16):
        return backbone(images.to(DEVICE, non_blocking=True)).last_hidden_state[:, 0].float()


@torch.no_grad()
def extract_features(backbone, loader):
    backbone.eval()
    features, labels = zip(*((embed_images(backbone, images), labels) for images, labels in loader), strict=True)
    return torch.cat(features), torch.cat(labels).to(DEVICE)


def warm_up_head(head, features, labels):
    optimizer = torch.optim.AdamW(head.parameters(), HEAD_RATE)
    for _ in range(HEAD_EPOCHS):
        for indices in torch.randperm(len(labels), device=DEVICE).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(features[indices]), labels[indices], label_smoothing=0.1).backward()
            optimizer.step()


def create_parameter_groups(backbone, head):
    """Each block gets `LAYER_DECAY` times the rate of the next. Only weight matrices have weight decay."""
    stages = [
        [head, backbone.layernorm],
        *([block] for block in reversed(backbone.encoder.layer)),
        [backbone.embeddings],
    ]
    for depth, modules in enumerate(stages):
        parameters = list(nn.ModuleList(modules).parameters())
        for is_matrix in (True, False):
            group = [parameter for parameter in parameters if (parameter.ndim in (2, 4)) == is_matrix]
            yield {"params": group, "lr": PEAK_RATE * LAYER_DECAY**depth, "weight_decay": WEIGHT_DECAY * is_matrix}


def fine_tune_model(backbone, head, loader, epoch_count):
    optimizer = torch.optim.AdamW(list(create_parameter_groups(backbone, head)), fused=True)
    step_count = epoch_count * len(loader)
    schedule = get_cosine_schedule_with_warmup(optimizer, step_count // 10, step_count)
    backbone.train()
    for _ in range(epoch_count):
        for images, labels in loader:
            optimizer.zero_grad()
            logits = head(embed_images(backbone, images))
            nn.functional.cross_entropy(logits, labels.to(DEVICE), label_smoothing=0.1).backward()
            nn.utils.clip_grad_norm_([*backbone.parameters(), *head.parameters()], 1.0)
            optimizer.step()
            schedule.step()


def main(table, hub_name, size, epoch_count=15):
    torch.manual_seed(0)
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file))
    class_indices = {label: index for index, label in enumerate(sorted({row["label"] for row in rows}))}
    train, test = (
        [(row["path"], class_indices[row["label"]]) for row in rows if row["split"] == split]
        for split in ("train", "test")
    )
    size, bicubic = int(size), v2.InterpolationMode.BICUBIC
    center_crop = v2.Resize(size, bicubic), v2.CenterCrop(size)
    augmentation = v2.RandomResizedCrop(size, scale=(0.5, 1), interpolation=bicubic), v2.RandomHorizontalFlip()
    backbone = AutoModel.from_pretrained(hub_name).to(DEVICE)
    head = nn.Linear(backbone.config.hidden_size, len(class_indices)).to(DEVICE)
    warm_up_head(head, *extract_features(backbone, create_loader(train, center_crop)))
    fine_tune_model(backbone, head, create_loader(train, augmentation, shuffle=True), int(epoch_count))
    features, labels = extract_features(backbone, create_loader(test, center_crop))
    print(json.dumps({"accuracy": (head(features).argmax(dim=1) == labels).float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
