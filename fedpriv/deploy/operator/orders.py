"""From what the operator asks for to a study's design, whatever its job."""

from dataclasses import dataclass

from fedpriv.config import Config
from fedpriv.deploy.jobs.reading import read_work
from fedpriv.deploy.layout import Deployment, ServerFolder
from fedpriv.deploy.operator import earlier
from fedpriv.deploy.operator.design import TrainingDesign, current_design, design
from fedpriv.deploy.operator.job_design import JobDesign, model_design, table_design
from fedpriv.deploy.party_data import read_public
from fedpriv.deploy.study import Study
from fedpriv.errors import InputError, unknown
from fedpriv.wire.jobs import JOBS, MODEL_JOBS, TABLE_JOBS, TRAINING, Job

AnyDesign = TrainingDesign | JobDesign


@dataclass(frozen=True)
class JobOrder:
    """The options --job, --by and --use."""

    job: Job = TRAINING
    by: str | None = None
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.job not in JOBS:
            raise unknown("job", self.job, JOBS)
        if self.by is not None and self.job != "stats":
            raise InputError("--by is for --job stats. Add that, or leave --by out")
        if self.columns and self.job not in TABLE_JOBS:
            raise InputError(
                f"--use is for --job {', '.join(TABLE_JOBS)}. A model's columns are those of "
                "its bounds file, or of the latest survey"
            )

    @property
    def trains(self) -> bool:
        return self.job == TRAINING

    def study(self, name: str, number: int = 1) -> Study:
        titled = name if self.trains or self.job in name else f"{name}-{self.job}"
        return Study(number=number, name=titled, job=self.job, by=self.by)


TO_TRAIN = JobOrder()


def design_for(
    config: Config, order: JobOrder, nodes: int, deployment: Deployment | None = None
) -> AnyDesign:
    """A `deployment` that exists may have a survey or a model from an earlier study."""
    study = order.study("")
    if order.job in MODEL_JOBS:
        return model_design(config, study, earlier.latest_model(deployment) if deployment else None)
    surveyed = earlier.latest_survey(deployment) if deployment else None
    if order.job in TABLE_JOBS:
        return table_design(config, study, order.columns, surveyed)
    return design(config, nodes, surveyed)


def design_of(server: ServerFolder) -> AnyDesign:
    """Of the study that the server has now, from its files."""
    if Study.of(server).job == TRAINING:
        return current_design(server)
    return JobDesign(read_work(server), read_public(server.schema))
