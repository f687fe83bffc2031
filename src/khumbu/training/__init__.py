"""Model training: the training loop, losses, checkpoints, fault tolerance and compilation."""
