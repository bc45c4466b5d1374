"""The general path: any causal model's own forward pass, with lean parts where checks allow."""
