"""Workers as actors on an existing Ray cluster, which need not share this machine's disk.

Each actor keeps an ordinary local worker process, so crashes and hangs are handled as usual.
The examples travel with each job, and a model in a folder is copied to each node once.
"""

import logging
import os
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from sweeper.core.errors import InputError
from sweeper.core.models import ModelSource, model_files
from sweeper.core.outcomes import (
    Failed,
    Fault,
    Interrupted,
    Measured,
    OutOfMemory,
    Progress,
)
from sweeper.data.cache import name_for
from sweeper.data.stream import Stream
from sweeper.devices.kinds import AUTO, GPU, HOST
from sweeper.spec.schema import DeviceSpec
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import Answer, OnProgress, Predict, Request, RunTrial, ScoreUntrained

try:
    import ray
    from ray._private.state import available_resources_per_node
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise InputError("cluster.ray needs Ray. Install sweeper's `ray` extra.") from None

_PLACEMENT_SECONDS = 120
_PIECE_BYTES = 64 * 2**20


def ray_workers(address: str, wanted: DeviceSpec, hang_seconds: float) -> list["RayWorker"]:
    """One for each free GPU of the cluster, or on CPUs one for the free cores of each node."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if not ray.is_initialized():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cluster.ray: cannot reach {address}: {error}") from None
    nodes = available_resources_per_node()
    gpus = [node for node, has in nodes.items() for _ in range(int(has.get("GPU", 0)))]
    if wanted.type != HOST and (wanted.type != AUTO or "GPU" in ray.cluster_resources()):
        device_type, places = GPU, [(node, {"num_gpus": 1, "num_cpus": 0}) for node in gpus]
    else:
        device_type = HOST
        cores = {node: int(free.get("CPU", 0)) for node, free in nodes.items()}
        places = [(node, {"num_cpus": count}) for node, count in cores.items() if count]
    if not places:
        raise InputError(f"cluster.ray: the cluster has no free {device_type} device.")
    settings = device_type, hang_seconds
    return [RayWorker(node, needs, settings) for node, needs in places[: wanted.workers]]


class RayWorker:
    """The coordinator's end of one actor."""

    def __init__(self, node: str, needs: dict[str, int], settings: tuple[str, float]) -> None:
        placement = NodeAffinitySchedulingStrategy(node, soft=False)
        options = needs | {"scheduling_strategy": placement, "max_concurrency": 2}
        self._start = partial(ray.remote(_Host).options(**options).remote, *settings)
        self._actor = self._start()
        self._folders: dict[str, Path] = {}
        self._placed, self.alive = False, True

    def call(self, request: Request[Answer], on_progress: OnProgress) -> Answer | Fault:
        try:
            if not self._placed:
                ray.get(self._actor.progress.remote(), timeout=_PLACEMENT_SECONDS)
                self._placed = True
            reply = self._actor.call.remote(self._for_node(request))
            while not ray.wait([reply], timeout=1)[0]:
                if progress := ray.get(self._actor.progress.remote()):
                    on_progress(progress)
            value = ray.get(reply)
        except ray.exceptions.GetTimeoutError:
            self.close()
            return Failed("its node has no free device")
        except ray.exceptions.OutOfMemoryError:
            self._actor = self._start()
            return OutOfMemory(
                "load", "Ray ended the worker, as its node ran out of memory", external=True
            )
        except ray.exceptions.RayTaskError as error:
            return Failed(f"{type(error.cause).__name__}: {error.cause}".split("\n")[0])
        except ray.exceptions.RayError as error:
            self.alive = False
            if not self._placed:  # such as when sweeper is not installed there
                return Failed(str(error).strip().split("\n")[-1])
            return Interrupted(f"its node was lost ({type(error).__name__})")
        if isinstance(value, InputError):
            raise value
        return value

    def interrupt(self) -> None:
        if self.alive:
            self._actor.interrupt.remote()

    def close(self) -> None:
        if self.alive:
            self.alive = False
            ray.kill(self._actor)

    def _for_node(self, request: Request[Answer]) -> object:
        if isinstance(request, RunTrial | ScoreUntrained):
            sample = request.job.sample
            general = replace(sample.general, mixed=self._copy_rows(sample.general.mixed))
            sample = replace(sample, train=self._copy_rows(sample.train), general=general)
            job = replace(request.job, source=self._copy(request.job.source), sample=sample)
            return replace(request, job=job)
        if isinstance(request, Predict):
            return replace(request, source=self._copy(request.source))
        return request

    def _copy(self, source: ModelSource) -> ModelSource:
        if not Path(source.location).is_absolute():
            return source  # Each node fetches a hub model for itself.
        folder = self._sent(str(source.revision), model_files(Path(source.location)))
        return replace(source, location=str(folder))

    def _copy_rows(self, stream: Stream | None) -> Stream | None:
        if stream is None:
            return None
        if (digest := stream.path.stem) not in self._folders:
            with tempfile.TemporaryDirectory() as scratch:
                stream.write_tokens(copy := Path(scratch, stream.path.name))
                self._sent(digest, [copy])
        return replace(stream, path=self._folders[digest] / stream.path.name)

    def _sent(self, digest: str, files: list[Path]) -> Path:
        """The folder on the node that has those files."""
        if digest not in self._folders:
            if not ray.get(self._actor.has_folder.remote(digest)):
                for path in files:
                    with path.open("rb") as file:
                        while piece := file.read(_PIECE_BYTES):
                            ray.get(self._actor.receive.remote(path.name, piece))
            self._folders[digest] = Path(ray.get(self._actor.folder.remote(digest)))
        return self._folders[digest]


class _Host:
    """The actor. Its files are under ~/.cache/sweeper on its node."""

    def __init__(self, device_type: str, hang_seconds: float) -> None:
        self._cache = Path.home() / ".cache/sweeper"
        self._cache.mkdir(parents=True, exist_ok=True)
        self._worker = LocalWorker(device_type, self._cache / "worker.log", hang_seconds)
        self._incoming: Path | None = None
        self._progress: Progress | None = None

    def call(self, request: Request[Answer]) -> Answer | Fault | InputError:
        self._progress = None
        folder = None
        if isinstance(request, RunTrial) and request.job.folder:  # The study's is on another disk.
            folder = self._cache / "trainings" / name_for(request.job.folder)
            request = cast(Request[Answer], RunTrial(replace(request.job, folder=folder)))
        try:
            answer = self._worker.call(request, partial(setattr, self, "_progress"))
        except InputError as error:
            return error
        if folder and isinstance(answer, Measured):
            shutil.rmtree(folder, ignore_errors=True)
        return answer

    def interrupt(self) -> None:
        self._worker.interrupt()

    def progress(self) -> Progress | None:
        return self._progress

    def has_folder(self, fingerprint: str) -> bool:
        return (self._cache / fingerprint).is_dir()

    def receive(self, name: str, piece: bytes) -> None:
        self._incoming = self._incoming or Path(tempfile.mkdtemp(".partial", dir=self._cache))
        with (self._incoming / name).open("ab") as file:
            file.write(piece)

    def folder(self, fingerprint: str) -> str:
        if self._incoming:
            try:
                self._incoming.rename(self._cache / fingerprint)
            except OSError:  # Another worker on this node got there first.
                shutil.rmtree(self._incoming)
            self._incoming = None
        return str(self._cache / fingerprint)
