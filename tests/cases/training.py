"""The body of an ordinary training step."""

import torch.nn.functional as F


def usual(self, x, y):
    self.optimizer.zero_grad()
    loss = F.mse_loss(self.model(x), y)
    loss.backward()
    self.optimizer.step()
    return loss.detach()
