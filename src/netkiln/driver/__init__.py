"""From a model to a build: options, stages, partitioning and the target registry."""
