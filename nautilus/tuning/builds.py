"""Candidates on their way from a choice to built kernels, and the cost model's pick among those that build."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, islice

from nautilus import codegen
from nautilus.codegen import Resources
from nautilus.errors import InternalError, Unsupported, without_frames
from nautilus.ir.sizes import Bucket
from nautilus.ir.space import Choice, Decision, Space, Stage
from nautilus.ir.target import Target
from nautilus.ir.tile import Kernel, TileProgram
from nautilus.tuning.pool import Inline, Job, Lost, Workers

log = logging.getLogger("nautilus.tuning")
# A few spilled words, outside the inner loop, cost nothing.
MOST_SPILL_BYTES = 256
MOST_TRIES, TRIES_IN_A_FAMILY, TRIES_FOR_NO_SPILLS = 24, 4, 3
Barred = Callable[[Stage, Choice], bool]


def label(choice: Choice) -> str:
    """The name of a choice within its stage."""
    return " ".join([choice.family, *(f"{knob}={value}" for knob, value in sorted(choice.knobs.items()))])


def find_choice(stage: Stage, choice: Choice) -> Choice | None:
    """The member of `stage` with the same family and knobs."""
    return next((c for c in stage.choices if c.family == choice.family and c.knobs == choice.knobs), None)


@dataclass(eq=False)
class Build:
    """A lowered choice whose kernels are being built."""

    stage: Stage
    choice: Choice
    program: TileProgram | None = None
    futures: list[Future[Resources]] = field(default_factory=list)
    refusal: Exception | None = None

    @property
    def done(self) -> bool:
        return all(future.done() for future in self.futures)

    @property
    def failure(self) -> BaseException | None:
        """Why it cannot run. This waits for the workers."""
        return self.refusal or next(filter(None, (future.exception() for future in self.futures)), None)

    @property
    def resources(self) -> Resources:
        """The most that any of its kernels takes."""
        each = [(r.registers, r.spill_bytes, r.shared_bytes) for r in (future.result() for future in self.futures)]
        return Resources(*(max(column) for column in zip((0, 0, 0), *each, strict=True)))


class Builder:
    """Builds each choice once."""

    def __init__(
        self, target: Target, workers: Workers, job: Callable[[Kernel, Bucket, Target], Job] = codegen.build_job
    ) -> None:
        self.target, self.workers, self._job = target, workers, job
        self._builds: dict[tuple[Stage, str], Build] = {}
        self._futures: dict[str, Future[Resources]] = {}

    def start(self, stage: Stage, choice: Choice) -> Build:
        key = stage, label(choice)
        if key not in self._builds:
            build = self._builds[key] = Build(stage, choice)
            try:
                build.program = stage.lower(choice)
                build.futures = [self._submit(kernel, build.program.bucket) for kernel in build.program.kernels]
            except (Unsupported, InternalError) as refusal:
                level = logging.WARNING if isinstance(refusal, InternalError) else logging.DEBUG
                log.log(level, "%s of %s cannot be generated: %s", label(choice), stage.program.name, refusal)
                build.refusal = without_frames(refusal)
        return self._builds[key]

    def _submit(self, kernel: Kernel, bucket: Bucket) -> Future[Resources]:
        job = self._job(kernel, bucket, self.target)
        key = repr(job)  # candidates share kernels, such as the merge of a split
        if key not in self._futures:
            self._futures[key] = self.workers.submit(job, threadsafe=kernel.backend == "cuda")  # NVRTC is
        return self._futures[key]

    def cancel(self) -> None:
        """Drop the builds that no worker has begun."""
        self._futures = {key: future for key, future in self._futures.items() if not future.cancel()}
        self._builds = {k: b for k, b in self._builds.items() if not any(f.cancelled() for f in b.futures)}

    def first_working(self, stage: Stage, barred: Barred) -> Build:
        """The cost model's first choice that builds, or one soon after it that does not spill."""
        working: list[Build] = []
        failure: BaseException | None = None
        allowed = (choice for choice in stage.choices if not barred(stage, choice))
        portable = (
            choice for choice in stage.choices if choice.family.startswith("triton") and not barred(stage, choice)
        )
        for choice in chain(islice(_fallbacks(allowed), MOST_TRIES), islice(portable, 1)):
            build = self.start(stage, choice)
            if isinstance(build.failure, Lost) and not isinstance(self.workers, Inline):
                log.warning("building in this process from here on, since %s", build.failure)
                self.workers, self._builds, self._futures = Inline(), {}, {}
                build = self.start(stage, choice)
            if build.failure:
                failure = failure or build.failure
                continue
            working.append(build)
            if build.resources.spill_bytes <= MOST_SPILL_BYTES or len(working) == TRIES_FOR_NO_SPILLS:
                break
        if not working:
            raise Unsupported(f"no schedule of {stage.program.name} can be built: {failure or 'all are known to fail'}")
        return min(working, key=lambda build: build.resources.spill_bytes)

    def model_picks(self, spaces: Iterable[Space], barred: Barred = lambda *_: False) -> dict[Space, Decision]:
        """For each space, the first plan whose stages all build. Nothing is run."""
        spaces = list(spaces)
        self.start_picks(spaces)
        return {space: self._model_pick(space, barred) for space in spaces}

    def start_picks(self, spaces: Iterable[Space]) -> None:
        for stage in (stage for space in spaces for stage in space.plans[0].stages):
            self.start(stage, stage.choices[0])

    def _model_pick(self, space: Space, barred: Barred) -> Decision:
        reasons = []
        for plan in space.plans:
            try:
                return Decision(plan, tuple(self.first_working(stage, barred).choice for stage in plan.stages))
            except Unsupported as reason:
                reasons.append(without_frames(reason))
        raise reasons[0]


def _fallbacks(choices: Iterable[Choice]) -> Iterator[Choice]:
    """The best few of each family, then ever further ones, since what stops a choice often stops those next to it."""
    seen: dict[str, int] = {}
    for choice in choices:
        rank = seen[choice.family] = seen.get(choice.family, 0) + 1
        if rank <= TRIES_IN_A_FAMILY or rank.bit_count() == 1:
            yield choice
