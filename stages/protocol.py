"""The interface between a stage and the runner.

A stage's `run` is a short script of *rounds*. A round is a named batch of tasks, and each task's
output is stored as one *unit*. `run` executes in the client, and sees only paths and statistics;
arrays are made and read in the tasks. To resume, the runner calls `run` again, and a round whose
units are all stored returns at once. So `run` must depend only on the stage's settings and inputs,
and a task that runs twice must give the same arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar, dataclass_transform, runtime_checkable

from PIL import Image
from pydantic import ConfigDict

from findling.stages.sources.listing import Listing
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.records import FORMAT_VERSION, StageProgress
from findling.storage_schemas.schemas.graph import DEGREE
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, Doubles, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

__all__ = ["Array", "ArraySpec", "Arrays", "Doubles", "Table", "TaskOutput", "Unit", "spans"]
"""What a stage needs of the store, beside the names that are defined here."""

T = TypeVar("T")
Given = Callable[[Table | None], TaskOutput]
"""Makes a round's one unit, from the round as it was."""


class FeatureExtractor(Protocol):
    """Turns one image into arrays."""

    @property
    def shorter_side(self) -> int:
        """The pixels needed on the shorter side. A larger image may be decoded scaled down."""

    def extract(self, image: Image.Image, full_size: tuple[int, int]) -> Arrays:
        """Return an upright RGB image's arrays. `full_size` is its size before any scaling."""

    def blank(self) -> Arrays:
        """Return the same for an image that was not read: no rows if ragged, else zeros."""


@runtime_checkable
class AsyncExtractor(Protocol):
    """A `FeatureExtractor` whose network runs elsewhere, while more images are decoded."""

    @property
    def ahead(self) -> int:
        """How many images may be in flight at once."""

    def begin(self, image: Image.Image, full_size: tuple[int, int]) -> Callable[[], Arrays]:
        """Start what `extract` does, and return a function that waits for the result."""


@dataclass(frozen=True)
class PowerIteration(ABC):
    """Each row block multiplies the whole last vector, and `update` makes its next entries of that.

    A block also returns a few sums, such as its share of the squared norm, and the next iteration
    is given their `totals`. Implement the abstract methods, and pass the object to `ctx.iterate`.
    The result has one unit for each block, and the statistics "rounds" and "residual".
    """

    graph: Table
    max_iterations: int
    tolerance: float
    """The iteration ends early once its residual is below this."""

    @abstractmethod
    def start(self, index: int, part: Doubles) -> Sequence[float]:
        """Write a block's initial entries into `part`, which is zero, and return its sums."""

    @abstractmethod
    def update(
        self, index: int, constants: Array, totals: Doubles, old: Doubles, new: Doubles
    ) -> Sequence[float]:
        """Turn `new` from a block's product into its next entries, and return its sums."""

    @abstractmethod
    def finish(self, index: int, part: Doubles, totals: Doubles) -> Arrays:
        """Return the arrays to store, given a block's entries of the final vector."""

    def constants(self, index: int) -> Array:
        """Return a value for each of a block's nodes, which is loaded with it for `update`."""
        return self.graph[index].view(DEGREE)

    def residual(self, totals: Doubles) -> float:
        """Return the length of the last step. By default the first sum is its square."""
        return float(totals[0] ** 0.5)

    @cached_property
    def first_nodes(self) -> Array:
        """Each block's first node, and lastly the number of nodes."""
        return offsets(self.graph.shapes(DEGREE.name)[:, 0])


class StageContext(Protocol):
    """The runner, as one stage sees it. Round names are unique in a stage, without "-"."""

    listing: Listing
    """The source as it was when the run began; the input that is named "source"."""
    frozen: bool
    """Whether this run must use the stored models, and learn nothing."""
    label_score: float
    """The lowest score of a confident object. Only a `stateful` stage may use it."""
    next_category_id: int
    """The lowest id that no category of this store has ever had."""
    read_seconds: float
    """The longest that one file's read may take."""
    given: Given | None
    """What the command that started the run has for this stage, as `teach` has labels."""

    @property
    def images(self) -> Table:
        """`IMAGE_ARRAYS`, from whichever of the stage's `inputs` read the images."""

    @property
    def last_images(self) -> Table | None:
        """`IMAGE_ARRAYS` as the last run left them, from which a lost catalog is rebuilt."""

    def has_input(self, stage: str) -> bool:
        """Return False for an input that a frozen run has dropped, because it was damaged."""

    def table(self, stage: str, round_name: str | None = None) -> Table:
        """Return a round of one of the stage's `inputs`; by default its result."""

    def stage(self, kind: type[T]) -> T:
        """Return one of the `inputs`, or a stage that they were made from, as this run has it."""

    def previous(self, round_name: str) -> Table | None:
        """Return this round as the stage last finished it, from whatever inputs."""

    def map(
        self,
        round_name: str,
        compute: Callable[[T], TaskOutput],
        units: Sequence[T],
        *,
        span: int = 0,
        depends_on: Callable[[T], object] | None = None,
        scratch: bool = False,
    ) -> Table:
        """Call `compute` on each of `units` in a task of its own, unless its output is stored.

        `compute` is sent once, so bind tables to it with `functools.partial`.
        `span` is the number of image ids per unit, if the units are ranges of images.
        A task is redone when any input or earlier round changes. With `depends_on`, it is redone
        only when that function's value changes. A `scratch` round is deleted when the stage ends.
        """

    def once(
        self, round_name: str, compute: Callable[[], TaskOutput], *, scratch: bool = False
    ) -> Table:
        """Run a round of one task: usually the reduce after a map."""

    def keep(self, round_name: str) -> Table:
        """Reuse a round as the stage last finished it, without computing."""

    def revise(self, round_name: str, compute: Callable[[Unit | None], TaskOutput]) -> Table:
        """Run one task that updates its own last result, even if inputs or settings changed."""

    def map_images(self, extractor: FeatureExtractor) -> Table:
        """Read the catalog's images, a block per task. The table also holds `IMAGE_ARRAYS`."""

    def iterate(self, round_name: str, iteration: PowerIteration, *, span: int = 0) -> Table:
        """Run a power iteration to its end, on all the workers, with checkpoints."""

    def put(self, round_name: str, outputs: Iterable[TaskOutput], *, span: int = 0) -> Table:
        """Store outputs that were made in the client, without starting a cluster."""


@dataclass(frozen=True)
class Growth:
    """The cost of a stage on a whole collection, as multiples of its cost on a sample."""

    seconds: float
    bytes_per_image: float = 1.0


@dataclass_transform(frozen_default=True)
class Stage(ABC):
    """A subclass is a frozen dataclass of the stage's settings. A `seed` field follows `--seed`."""

    __pydantic_config__: ClassVar[ConfigDict] = {"allow_inf_nan": False}

    name: ClassVar[str]
    version: ClassVar[int]
    """Raise it whenever results change, or stores will keep the old ones."""
    inputs: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[ArraySpec, ...]]
    """Every array that stays in the store; `inspect` and the schema page explain these."""
    reads_images: ClassVar[bool] = False
    """Whether it is the one stage of its method that calls `map_images`."""
    supports_inference: ClassVar[bool] = False
    """Whether it can treat each image alone, given stored models. A frozen run computes only
    these stages. The others learn from the whole collection, and are kept as they are."""
    stateful: ClassVar[bool] = False
    """Whether it keeps one folder for all settings and methods, so that it sees its last run."""
    fixed_cost: ClassVar[bool] = False
    """Whether it learns from a sample, so that its time and size do not grow with the images."""
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def backed_up(self) -> tuple[str, ...]:
        """The rounds to keep a second copy of, since they could not be computed again."""
        return ()

    def identity(self) -> Mapping[str, object]:
        """Return the values that decide the results. It is called first, and may refuse them."""
        return asdict(self)

    @property
    def fingerprint(self) -> str:
        return fingerprint([FORMAT_VERSION, self.name, self.version, self.identity()])

    def planned(self) -> StageProgress:
        """Return the stage as pending. Its settings name its folder, and its inputs its units."""
        folder = fingerprint([FORMAT_VERSION, self.name]) if self.stateful else self.fingerprint
        return StageProgress(name=self.name, fingerprint=folder)

    def check_with(self, stages: Sequence["Stage"]) -> None:  # noqa: B027 (most need none)
        """Refuse, before any work, settings that conflict with the method's other stages."""

    def worker_bytes(self, images: int) -> float:
        """Memory to allow for each worker, where that grows with the collection."""
        return 0.0

    def max_local_workers(self) -> int | None:
        """Return a limit on local workers, if something other than cores or RAM sets one."""
        return None

    def growth(self, stages: Sequence["Stage"], sample: int, images: int) -> Growth:
        """For `estimate`: how the cost grows from `sample` images to `images`, in this method."""
        return Growth(1.0, sample / images) if self.fixed_cost else Growth(images / sample)

    def summary(self, result: Table) -> str:
        """Return a few words on what the stage chose, for `status` and `inspect`."""
        return ""

    def superlinear_seconds(self, images: int) -> float:
        """For `estimate`: core time on this machine that a small sample does not show."""
        return 0.0

    @abstractmethod
    def run(self, ctx: StageContext) -> Table:
        """Run the rounds, and return the one that later stages read by default."""
