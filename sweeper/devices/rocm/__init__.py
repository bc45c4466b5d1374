"""AMD's GPUs. A ROCm build of torch drives them under the name `cuda`."""
