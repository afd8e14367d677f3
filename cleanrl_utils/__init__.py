"""What the training scripts share: everything that adapts, stores, measures, speeds up or publishes."""
