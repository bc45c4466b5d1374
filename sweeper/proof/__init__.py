"""A GPU proves each fast part against plain PyTorch, before anything is trained with it."""
