"""The training input pipeline: examples, batches, augmentation and loader workers."""
