"""Keep one file's rows out of another part: copies, and rows of the same document or prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sweeper.core.errors import InputError
from sweeper.data.corpus import Corpus
from sweeper.data.links import REASONS, Kind, in_sql, tying_kinds
from sweeper.data.part import Part

# These kinds come with a prompt. If the prompts are a task's topics, they say nothing of an answer.
_OF_A_PROMPT = (Kind.PROMPT, Kind.CONVERSATION, Kind.PASSAGE, Kind.SYSTEM_PASSAGE)
_ROWS_PER_TOPIC = 10  # at least, on average


@contextmanager
def _attached(corpus: Corpus, other: Corpus) -> Iterator[None]:
    corpus.database.execute("ATTACH ? AS other", (f"{other.path.as_uri()}?immutable=1",))
    yield
    corpus.database.commit()
    corpus.database.execute("DETACH other")


def have_the_same_rows(corpus: Corpus, other: Corpus) -> bool:
    only_in = "SELECT count(*) FROM {}.file_rows WHERE copy NOT IN (SELECT copy FROM {}.file_rows)"
    with _attached(corpus, other):
        sides = (("main", "other"), ("other", "main"))
        return not any([corpus.value(only_in.format(*each)) for each in sides])


def also_in(corpus: Corpus, other: Corpus) -> str:
    """The condition for rows that anything ties to one of the other's."""
    if corpus.spec.rules != "identity":
        return _by_copy_or_prompt(corpus, other)
    return f"file_row IN (SELECT file_row FROM {_ties(corpus, other)})"


def _ties(corpus: Corpus, other: Corpus) -> str:
    """The name of a table of the marks that both have, and that are no boilerplate."""
    table = f"ties_to_{other.path.stem}"
    kinds = in_sql(tying_kinds(corpus.spec.group))
    with _attached(corpus, other):
        corpus.database.execute(f"""
            CREATE TEMP TABLE IF NOT EXISTS {table} AS SELECT * FROM main.marks
            WHERE kind IN {kinds} AND hash IN (SELECT hash FROM other.marks)
            AND hash NOT IN (SELECT hash FROM main.common_links)
        """)
    return table


def _by_copy_or_prompt(corpus: Corpus, other: Corpus) -> str:
    """As the studies of format 3 and earlier began."""
    table = f"also_in_{other.path.stem}"
    common = " UNION ".join(
        f"SELECT hash FROM {side}.common_links WHERE kind = {Kind.PROMPT:d}"
        for side in ("main", "other")
    )
    with _attached(corpus, other):
        corpus.database.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} (id INTEGER PRIMARY KEY)")
        corpus.database.execute(f"""
            INSERT OR IGNORE INTO {table} SELECT id FROM main.file_rows
            WHERE copy IN (SELECT copy FROM other.file_rows)
            OR prompt IN (SELECT prompt FROM other.file_rows EXCEPT SELECT * FROM ({common}))
        """)
    return f"file_row IN {table}"


def without(part: Part, other: Corpus, key: str, other_key: str) -> Part:
    """The keys are those under `data` that name the two. It never takes most of the train rows."""
    is_guarded = part.corpus.spec.rules == "identity"
    shared = also_in(part.corpus, other)
    reasons = "as a copy or by their prompt"
    if is_guarded:
        kinds, topics = _kinds_that_tie(part, other)
        if topics and key == "train":
            note = (
                f"{topics:,} prompts of data.{other_key} have many answers each in data.train. "
                "They are taken as topics, and trained on. The score says nothing of new prompts."
            )
            part = replace(part, notes=(*part.notes, note))
        shared = f"{shared.removesuffix(')')} WHERE kind IN {in_sql(kinds)})"
        reasons = f"through {' or '.join(dict.fromkeys(REASONS[kind] for kind in kinds))}"
    if not (count := part.where(shared).file_rows):
        return part
    note = f"{count:,} rows of data.{key} are in data.{other_key} too, {reasons}."
    rest = replace(part.where(f"NOT {shared}"), left_out=part.left_out + count)
    if not len(rest) or (is_guarded and key == "train" and rest.left_out > rest.file_rows):
        share = "or leave it out" if other_key == "test" else "or give it as a share such as 0.1"
        raise InputError(
            f"{note} That leaves only {rest.file_rows:,}. Name other rows in data.{other_key}, "
            f"{share}. To keep all but exact copies, set data.group to row."
        )
    use = "left out of training" if key == "train" else "only used to test"
    return replace(rest, notes=(*part.notes, f"{note} They are {use}."))


def _kinds_that_tie(part: Part, other: Corpus) -> tuple[list[Kind], int]:
    """And how many prompts are only topics: most rows have one of them, and each has many rows."""
    own = f"SELECT file_row FROM rows WHERE {part.condition}"
    found = part.corpus.database.execute(f"""
        SELECT kind, count(DISTINCT file_row), count(DISTINCT hash)
        FROM {_ties(part.corpus, other)} WHERE file_row IN ({own}) GROUP BY kind
    """)
    counts = {Kind(kind): (rows, links) for kind, rows, links in found}
    rows, prompts = counts.get(Kind.PROMPT, (0, 0))
    if rows > part.file_rows / 2 and rows >= _ROWS_PER_TOPIC * prompts:
        return [kind for kind in counts if kind not in _OF_A_PROMPT], prompts
    return list(counts), 0
