"""llama.cpp and Ollama: their programs, and a trained prompt format in their templates."""
