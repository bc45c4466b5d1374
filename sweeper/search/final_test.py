"""After every choice: score the pick's own weights on the test rows."""

from contextlib import suppress
from dataclasses import replace

from sweeper.core.errors import InputError, NoResultError, ScorerError
from sweeper.reporting.terminal import Terminal
from sweeper.search.setup import Setup
from sweeper.study.pick import Pick
from sweeper.study.study import Study
from sweeper.study.trial import Trial
from sweeper.workers.messages import ScoreTest
from sweeper.workers.pool import WorkerPool


def score_on_test_rows(setup: Setup, study: Study, pool: WorkerPool, terminal: Terminal) -> None:
    """It adds to `Manifest.tested`, and drops what was scored on rows that have since changed."""
    tested = setup.manifest.tested
    digests = {sample.test_digest for sample in setup.samples.values()}
    for number in [number for number in tested if tested[number]["digest"] not in digests]:
        del tested[number]
    if not (trial := _full_training_of_pick(study)) or str(trial.number) in tested:
        return
    spec = setup.spec
    job = setup.job(trial.config)
    folder = setup.folder.training(trial.config, 1)
    if not job.sample.test_digest or not folder.exists() or spec.cluster.ray:
        return
    source = next(source for source in spec.sources if source.name == trial.config.model)
    request = ScoreTest(
        replace(job, folder=folder, scorer=setup.scorer),
        spec.tokenization(source, template=trial.config.prompt_template),
        spec.sample_sizes(),
    )
    try:
        scores = pool.call(request, on_progress=terminal.show_scoring)
    except ScorerError:
        raise
    except InputError as fault:
        terminal.warn(f"The pick was not scored on the test rows. {fault}")
        return
    if isinstance(scores, dict):
        tested[str(trial.number)] = scores | {"digest": job.sample.test_digest}
    else:
        terminal.warn(f"The pick was not scored on the test rows: {scores.reason}")


def _full_training_of_pick(study: Study) -> Trial | None:
    with suppress(NoResultError):
        longest = study.longest(Pick().of(study).config)
        if study.manifest.goal and longest and longest.fraction == 1:
            return longest
    return None
