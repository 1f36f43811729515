"""One `Task` for each kind of model: its preprocessing, postprocessing and explanation."""

from service.store.version import ModelArtifacts
from service.tasks.base import Task
from service.tasks.image import ImageTask, PhotoTask
from service.tasks.number import NumberTask
from service.tasks.text import TextTask

_TASKS: dict[str, type[Task]] = {"image": ImageTask, "number": NumberTask, "text": TextTask}


def create_task(artifacts: ModelArtifacts) -> Task:
    is_photo = artifacts.manifest.preprocessing.kind == "photo"
    return (PhotoTask if is_photo else _TASKS[artifacts.manifest.architecture.task])(artifacts)
