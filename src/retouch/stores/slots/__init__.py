"""One small class for each way a module or mapping holds a tensor."""
