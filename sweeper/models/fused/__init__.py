"""The fused path: a tested architecture's weights, run through hand-derived passes."""
