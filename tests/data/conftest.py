import pytest

from sweeper.data.split import split
from sweeper.data.survey import pieces
from sweeper.spec.load import spec_from_dict
from tests import tiny


class Reader:
    """Each row of a file as text, with the trained parts in brackets."""

    def __init__(self, folder):
        self.folder, self.notes = folder, ""

    def __call__(self, name, content=None, tokenizer=None, **data):
        path, tokenizer = self.folder / name, tokenizer or tiny.byte_tokenizer()
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        spec = spec_from_dict({"model": "m", "data": {"train": path, "eval": path} | data})
        train, _ = split(spec.data, 0, tokenizer)
        self.notes = "\n".join(train.corpus.notes)
        self.pieces = [pieces(example, tokenizer) for example in train.examples()]
        self.texts = ["".join(text for text, _ in example) for example in self.pieces]
        return [
            "".join(f"[{text}]" if trained else text for text, trained in example)
            for example in self.pieces
        ]

    def trained(self, *arguments, **data):
        """Only the trained parts, of every example."""
        self(*arguments, **data)
        return [text for example in self.pieces for text, trained in example if trained]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)
