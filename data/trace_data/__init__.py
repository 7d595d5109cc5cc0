"""Tasks as NumPy arrays: ABSynth, Alchemy, corpus files, or your own."""

from trace_data.absynth import generate_corpus
from trace_data.absynth.grammar import FRAMES, Frame
from trace_data.alchemy import alchemy_task
from trace_data.alchemy.episodes import generate_episodes
from trace_data.alchemy.published import read_episodes
from trace_data.corpus import Sentence
from trace_data.errors import DataError
from trace_data.formats import read_corpus
from trace_data.language import language_task
from trace_data.skill import Skill
from trace_data.skill_reading import read_skills
from trace_data.skill_tasks import skill_task
from trace_data.split import Split
from trace_data.subwords import subword_task
from trace_data.task import Event, Task, nested_events
from trace_data.training_data import TrainingData, training_data_of
from trace_data.training_file import read_training_data

__all__ = [
    "FRAMES",
    "DataError",
    "Event",
    "Frame",
    "Sentence",
    "Skill",
    "Split",
    "Task",
    "TrainingData",
    "alchemy_task",
    "generate_corpus",
    "generate_episodes",
    "language_task",
    "nested_events",
    "read_corpus",
    "read_episodes",
    "read_skills",
    "read_training_data",
    "skill_task",
    "subword_task",
    "training_data_of",
]
