"""Clones a CSV file's discrete actions in PyTorch, and prints the best held-out accuracy.

    python clone_with_torch.py LOG.csv TARGET_ACCURACY MAX_SECONDS

It has steadyrl's network, batch size and held-out rows. Its learning rate halves after each epoch
that does not improve the accuracy. It stops at the target, or at the time limit.
"""

import sys
import time

import pandas as pd
import torch
from torch import nn

path, target, max_seconds = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
deadline = time.perf_counter() + max_seconds
frame = pd.read_csv(path)
inputs = torch.tensor(frame.filter(like="observation").to_numpy("float32"))
inputs, labels = (inputs - inputs.mean(0)) / inputs.std(0), torch.tensor(frame["action"].to_numpy())
train_count = len(labels) * 9 // 10
hidden_layers = (
    nn.Sequential(nn.Linear(size, 64), nn.LayerNorm(64, elementwise_affine=False), nn.Tanh())
    for size in (inputs.shape[1], 64)
)
model = nn.Sequential(*hidden_layers, nn.Linear(64, int(labels.max()) + 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0, 1e-3)
best_accuracy = 0.0
while best_accuracy < target and time.perf_counter() < deadline:
    for rows in torch.randperm(train_count).split(256):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        accuracy = (model(inputs[train_count:]).argmax(1) == labels[train_count:]).float().mean()
    schedule.step(accuracy)
    best_accuracy = max(best_accuracy, accuracy.item())
print(best_accuracy)
