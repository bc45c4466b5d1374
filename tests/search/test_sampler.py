from sweeper.knobs import TrialConfig
from sweeper.record import Record
from sweeper.search.ledger import Ledger
from sweeper.search.sampler import candidates
from sweeper.spec.load import spec_from_dict
from sweeper.trial import Completed, OutOfMemory


def test_the_sampler_learns_to_avoid_what_runs_out_of_memory():
    space = {"batch_size": [1, 2, 4, 8], "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
    spec = spec_from_dict({"model": "m", "space": space}, needs_data=False)
    late = []
    for seed in range(3):
        ledger = Ledger("sqlite:///:memory:", "s", spec.searched)
        for _ in range(30):
            point = next(candidates(ledger, spec.domains, seed))
            config = TrialConfig(**point)
            fits = Completed(config.batch_size, config.batch_size, config.learning_rate, 1, [])
            outcome = fits if config.batch_size < 4 else OutOfMemory("forward", "")
            ledger.finish(Record(ledger.begin(point, config), config, outcome, 0, 0))
        late += [record.state == "oom" for record in ledger.records[10:]]
    assert sum(late) / len(late) < 0.3  # Half the space is too large.
