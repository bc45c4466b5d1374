"""Run llama.cpp's converter: `converter_main.py SCRIPT PRE_TOKENIZER ARGUMENT...`.

The converter names a pre-tokenizer by a hash of some tokens' ids. So it refuses any vocabulary that
it has not seen, and may name one that splits text otherwise than the model was trained on. Unless
PRE_TOKENIZER is blank, that name is written instead.
"""

import runpy
import sys
from pathlib import Path


def main(script: str, pre_tokenizer: str, *arguments: str) -> None:
    sys.path.insert(0, str(Path(script).parent))
    sys.argv = [script, *arguments]
    converter = runpy.run_path(script)
    for kind in converter["ModelBase"].__subclasses__() if pre_tokenizer else ():
        if hasattr(kind, "get_vocab_base_pre"):
            kind.get_vocab_base_pre = lambda *_: pre_tokenizer
    converter["main"]()


if __name__ == "__main__":
    main(*sys.argv[1:])
