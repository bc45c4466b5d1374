"""Start a study's workers, on this machine's devices or on a cluster, and keep the like ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from sweeper.core.errors import InputError, SweeperError
from sweeper.core.units import format_size
from sweeper.devices.cpu.description import cores
from sweeper.devices.device import Device
from sweeper.devices.kinds import HOST
from sweeper.spec.schema import DeviceSpec
from sweeper.workers.local import LocalWorker
from sweeper.workers.messages import DescribeDevice
from sweeper.workers.pool import Worker, WorkerPool

_OWN_CONTEXT_BYTES = 1.25 * 2**30  # More of a GPU than this, taken at the start, is someone else's.


@dataclass(frozen=True)
class WorkerGroup:
    """The workers that a study runs on, all with the same kind of device."""

    device: Device  # what each worker has
    size: int
    reader: Worker  # on this machine, so it can read the data


def start_workers(
    wanted: DeviceSpec,
    ray_address: str | None,
    hang_seconds: float,
    pool: WorkerPool,
    known_device: str | None,
    warn: Callable[[str], None],
) -> WorkerGroup:
    """`known_device` is the one that the study began on, if it has begun."""
    if ray_address:
        from sweeper.workers.ray_cluster import ray_workers

        placed = pool.wait(pool.start(lambda: ray_workers(ray_address, wanted, hang_seconds)))
        workers = [pool.add(worker) for worker in placed]
    else:
        workers = _local_workers(wanted, hang_seconds, pool)
    futures = [pool.send(DescribeDevice(), worker) for worker in workers]
    answers = [pool.wait(future) for future in futures]
    names = Counter(answer.name for answer in answers if isinstance(answer, Device))
    if not names:
        cause = getattr(answers[0], "reason", answers[0])
        raise SweeperError(f"No worker could start: {cause}")
    name = known_device if known_device in names else names.most_common(1)[0][0]

    kept = []
    for worker, answer in zip(workers, answers, strict=True):
        if isinstance(answer, Device) and answer.name == name:
            kept.append((worker, answer))
            continue
        worker.close()
        if isinstance(answer, Device):
            warn(f"Leaving {answer.name} idle: its numbers would not compare with {name}'s.")
        else:
            warn(
                f"Going on without a worker that did not start: {getattr(answer, 'reason', answer)}"
            )
    device = min((device for _, device in kept), key=lambda device: device.free_bytes)
    taken = device.total_bytes - device.free_bytes
    if device.own_memory and taken > _OWN_CONTEXT_BYTES:
        warn(
            f"Another process holds about {format_size(taken)} of the GPU, and may skew the speeds."
        )
    if ray_address:
        return WorkerGroup(device, len(kept), pool.add(LocalWorker(HOST, pool.log), trains=False))
    if not device.own_memory:  # They share the machine's memory.
        device = replace(device, free_bytes=device.free_bytes // len(kept))
    return WorkerGroup(device, len(kept), kept[0][0])


def _local_workers(spec: DeviceSpec, hang_seconds: float, pool: WorkerPool) -> list[Worker]:
    wanted, shared = spec.workers, {}
    if wanted and wanted > 1:
        shared["OMP_NUM_THREADS"] = str(max(1, cores() // wanted))

    def start(**environment: str) -> Worker:
        return pool.add(LocalWorker(spec.type, pool.log, hang_seconds, shared | environment))

    first = start()
    device = pool.ask(DescribeDevice(), first)
    if wanted and wanted > device.slots:
        raise InputError(
            f"device.workers is {wanted}, but this machine has {device.slots} "
            f"{device.slot_name}, and a shared one gives wrong speeds."
        )
    count = wanted or (device.slots if device.own_memory else 1)
    return [first, *(start(**device.worker_environment(slot)) for slot in range(1, count))]
