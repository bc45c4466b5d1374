"""`sweeper setup-gguf`."""

from sweeper.reporting.terminal import Terminal
from sweeper.serving.tools import set_up


def setup_gguf() -> None:
    """Get llama.cpp's converter, quantizer and server, which `train --gguf` needs."""
    with Terminal() as terminal:
        tools = set_up(terminal.status)
    for name, path in vars(tools).items():
        print(f"{name}: {path}")
