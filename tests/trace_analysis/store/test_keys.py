"""Keys are part of the format. These were written by the first release."""

import dataclasses
import json

import pytest

from helpers import ROOT
from trace_analysis.signals import registry
from trace_analysis.store import schemas
from trace_analysis.store.folder import RunFolder
from trace_jax.models.transformer import transformer
from trace_jax.models.transformer_config import TransformerConfig

RUN = ROOT / "tests" / "fixtures" / "run-v1"
RELEASED = json.loads((RUN / "results" / "index.json").read_text())["signals"]["performance"]["key"]
TINY = {"width": 8, "ffn": 8}


def with_new_field(kind):
    return dataclasses.make_dataclass("Later", [("added", int, 7)], bases=(kind,), frozen=True)


def key(config, settings):
    task = RunFolder(RUN).task()
    return schemas.result_key(
        signal="performance",
        version="1",
        code="",
        settings=schemas.keyed_settings("performance", settings, built_in=True),
        data_hash=json.loads((RUN / "run.json").read_text())["data_hash"],
        model=transformer(config, task.vocabulary, task.classes).identity,
        anchors={},
    )


def test_a_new_setting_changes_a_key_only_away_from_its_default():
    settings = registry.default_settings("performance")
    model, signal = with_new_field(TransformerConfig), with_new_field(type(settings))
    assert key(TransformerConfig(**TINY), settings) == key(model(**TINY), signal()) == RELEASED
    assert RELEASED not in (
        key(model(**TINY, added=8), signal()),
        key(model(**TINY), signal(added=8)),
    )


@pytest.mark.parametrize("name", schemas.ALWAYS_KEYED)
def test_each_signals_keyed_settings_are_the_released_ones_in_their_order(name):
    released = json.loads((RUN.parent / "settings-v1.json").read_text())[name]
    keyed = schemas.keyed_settings(name, registry.default_settings(name), built_in=True)
    assert list(keyed) == released[: len(keyed)] == list(schemas.ALWAYS_KEYED[name])
