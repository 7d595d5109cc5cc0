"""Which stored results are measurements of this model by this signal.

One rule decides. A model or a signal has a record: the hash of the model's operations, or the
signal's version, settings and fingerprint. The same record is the same thing, and another record is
another, whose results go under another key. Where a record cannot tell, a few stored results are
measured again and compared. Nothing is ever deleted, so going back finds the old results.

`lineage` answers the same question for checkpoints.
"""

import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trace_analysis.replay.checkpoints import Past
from trace_analysis.replay.fingerprint import PACKAGES, fingerprint, source_digest, users_sources
from trace_analysis.replay.meter import Meter, adam_at, snapshot_for
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal, evenly_spread
from trace_analysis.signals.study import Study, bounded_batch
from trace_analysis.store import corrections
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Record, Result
from trace_analysis.store.schemas import (
    Declaration,
    ModelRecord,
    keyed_settings,
    result_key,
    variant_key,
)
from trace_jax import Batch, TraceError, Trajectory, trees
from trace_jax.checkpoints.trajectory import load_sound
from trace_jax.computation import Program, changed_parts, declared, library_versions
from trace_jax.errors import DamagedCheckpoint
from trace_jax.models.huggingface import PretrainedModel, measured_alike
from trace_jax.models.model import Variables
from trace_jax.models.parts import KINDS, Groups, owners_of
from trace_jax.tracing.sites import sites_in, visiting
from trace_jax.trees import free_part, of_free_part

PROBE_EXAMPLES = 4  # in the batch that a model's operations are recorded on
_SPOT_CHECKS = 3
_ROUNDING = 1e-4  # relative
_ROUNDING_NEAR_0 = 2e-6  # of a built-in signal, since releases have given a loss near 0 more digits
MeterFor = Callable[[Variables], Meter]  # given a checkpoint, for its shapes


def identify_model(journal: Journal, study: Study, trajectory: Trajectory) -> ModelRecord:
    """The folder's record of this model, or a new one."""
    if study.model.identity:
        return _named_model(journal, study)
    program = _measuring_program(study)
    hashes = program.traced.hashes
    exposes = [*hashes, _grouping(study.model.groups, study), *_exposed_parts(study, program.data)]
    alike = [known for known in reversed(journal.index.models.values()) if known.exposes == exposes]
    for known in alike:
        if known.computation.hashes == hashes:
            return known
    for known in alike:
        if not changed_parts(known.computation, program.sampled):
            return dataclasses.replace(known, computation=program.sampled)
    contradicts = contradicts_stored_loss(journal, study, trajectory)
    return ModelRecord(fingerprint([hashes, exposes]), program.sampled, exposes, contradicts)


def _named_model(journal: Journal, study: Study) -> ModelRecord:
    """It is taken at its word, and keeps its record if only how it trains has changed since."""
    model, known = study.model, journal.index.models
    name = model.identity
    if (grouping := _grouping(model.groups, study)) != _grouping({}, study):
        name += f" {grouping}"
    record = ModelRecord(name, declared(model.identity))
    if not isinstance(model, PretrainedModel):
        return record
    alike = (old for old in reversed(known.values()) if measured_alike(old.id, name))
    record = known.get(name) or next(alike, record)
    in_doubt = model.architecture.padding_in_doubt
    return dataclasses.replace(record, exposes=[corrections.PADDING_IN_DOUBT] if in_doubt else [])


def _measuring_program(study: Study) -> Program:
    def parts(variables: Variables, batch: Batch) -> Mapping[str, Any]:
        outputs, hidden = study.model.apply(variables, batch.inputs, None)
        loss_at = of_free_part(
            lambda params: study.model.loss({**variables, "params": params}, batch)[0],
            variables["params"],
        )
        loss, gradient = jax.value_and_grad(loss_at)(free_part(variables["params"]))
        states = {f"hidden state {name}": state for name, state in hidden.items()}
        return OrderedDict(outputs=outputs, loss=loss, gradient=gradient, **states)

    return Program(parts, study.like, bounded_batch(study, "val", PROBE_EXAMPLES))


def _grouping(groups: Groups, study: Study) -> str:
    return fingerprint([owners_of(groups, kind, study.like["params"]) for kind in KINDS])


def _exposed_parts(study: Study, batch: Batch) -> list[str]:
    """A hash of what its sites mark and one of its blocks and heads, if it has any."""

    def forward(variables: Variables, inputs: Any) -> Any:
        return study.model.apply(variables, inputs, None)

    def marked(variables: Variables, inputs: Any) -> dict[str, Any]:
        run = functools.partial(forward, variables, inputs)
        return {"sites": visiting(run, lambda kind, x, _: (x, x), [None] * len(sites))[1]}

    try:
        sites = sites_in(forward, study.like, batch.inputs)
    except TraceError:  # `heads` says why they cannot be reached, and no other signal reads them
        sites = []
    parts = {kind: found for kind, found in study.model.groups.items() if kind not in KINDS}
    if not (sites or parts):
        return []
    hashes = sites and Program(marked, study.like, batch.inputs).traced.hashes
    return [fingerprint([sites, hashes, parts])]


def contradicts_stored_loss(journal: Journal, study: Study, trajectory: Trajectory) -> bool:
    """Where a loss was stored with no record of its model, whether this model gives another."""
    old = next(iter(journal.index.declarations.get("performance", ())), None)
    if old is None or old.model is not None:
        return False
    settings = {f"performance.{name}": value for name, value in old.settings.items()}
    (signal,), _ = registry.resolve(["performance"], study.task, settings)
    meter_for = functools.partial(Meter, signal, study, chunk=1)
    return _reproduces(journal, old.key, signal, meter_for, trajectory) is False


def declaration_for(
    journal: Journal,
    signal: Signal,
    meter_for: MeterFor,
    trajectory: Trajectory,
    anchors: Mapping[str, str],
) -> Declaration:
    """For the journal's current model, under an earlier key if that key's results still hold."""
    new = _new_declaration(journal, signal, anchors)
    for old in _candidates(journal, new):
        has_same_record = _record_of(old) == _record_of(new)
        edited = _edited_sources(old) if has_same_record else {}
        sources = old.sources | edited if has_same_record else {}
        if has_same_record and not edited:
            return _under_key_of(old, new, sources)
        # Another fingerprint may be an edit that shows at only a few steps, so all are checked.
        thorough = _has_other_code(old, new)
        holds = _reproduces(journal, old.key, signal, meter_for, trajectory, thorough)
        if holds or (holds is None and (has_same_record or _no_change_in_sight(old, new))):
            has_gaps = _steps_under(journal, signal.name, old.key).difference(trajectory.steps)
            unchecked = holds is None or (thorough and has_gaps)
            caution = _unchecked_caution(signal, old, new, edited) if unchecked else ""
            return _under_key_of(old, new, sources, caution)
        if edited:
            new = dataclasses.replace(new, key=variant_key(new.key, edited))
    return new


def _under_key_of(
    old: Declaration, new: Declaration, sources: dict[str, str], caution: str = ""
) -> Declaration:
    return dataclasses.replace(
        new, key=old.key, sources=sources | new.sources, caution=caution or old.caution
    )


def _new_declaration(journal: Journal, signal: Signal, anchors: Mapping[str, str]) -> Declaration:
    assert journal.index.model is not None
    built_in, version = registry.is_ours(signal), full_version(signal)
    keyed: dict[str, Any] = {
        "version": corrections.keyed_version(signal.name, version) if built_in else version,
        "code": code_of(signal),
        "settings": keyed_settings(signal.name, signal.settings, built_in=built_in),
        "model": journal.index.model.id,
        "anchors": dict(anchors),
    }
    return Declaration(
        name=signal.name,
        key=result_key(signal=signal.name, data_hash=journal.folder.manifest().data_hash, **keyed),
        built_in=built_in,
        python="" if built_in else sys.implementation.cache_tag,
        libraries="" if built_in else library_versions(),
        sources={} if built_in else users_sources(),
        stages=list(signal.stages),
        plots=[dataclasses.asdict(plot) for plot in signal.plots],
        watch=[dataclasses.asdict(watch) for watch in signal.watch],
        metrics=[dataclasses.asdict(metric) for metric in signal.metrics],
        needs_earlier=dict(signal.needs_earlier),
        **keyed,
    )


def full_version(signal: Signal) -> str:
    """Its version, and then a hash of its own data if it has any."""
    if signal.data is None:
        return signal.version
    return f"{signal.version} {fingerprint(signal.data)}"


def code_of(signal: Signal) -> str:
    """Empty for a built-in signal, whose `version` stands for its code."""
    if registry.is_ours(signal):
        return ""
    return fingerprint((signal.measure, signal.prepare, signal.settings))


def _record_of(declaration: Declaration) -> tuple[Any, ...]:
    """Beside its version and settings."""
    return declaration.model, declaration.code, declaration.anchors


def _candidates(journal: Journal, new: Declaration) -> list[Declaration]:
    """The earlier declarations whose results may be those of `new`: one a key, the latest first."""
    earlier = [
        old
        for old in reversed(journal.index.declarations.get(new.name, ()))
        if old.settings == new.settings and old.version in (None, new.version)
    ]
    if same := [old for old in earlier if _record_of(old) == _record_of(new)]:
        return _first_of_each_key(same)
    if any(record.key == new.key for record in journal.results(new.name)):
        return []
    # What a later declaration replaced was other code then, whatever has been upgraded since.
    return [
        old
        for old in _first_of_each_key(earlier)
        if _could_be(journal, old, new) and (old is earlier[0] or not _has_other_code(old, new))
    ]


def _first_of_each_key(declarations: list[Declaration]) -> list[Declaration]:
    by_key: dict[str, Declaration] = {}
    for declaration in declarations:
        by_key.setdefault(declaration.key, declaration)
    return list(by_key.values())


def _could_be(journal: Journal, old: Declaration, new: Declaration) -> bool:
    """Whether their records differ only in ways that prove nothing.

    The old one may lack its model and code. The model may name other hidden states now. And an
    upgrade may change a fingerprint: another Python has other bytecode, and a library's objects
    that the signal reads, such as a `Task`, may have gained a field.
    """
    if not journal.index.is_of_current_model(old):
        return False
    if old.model is None:
        # Where the model names itself and the signal is ours, the keys have already told.
        model = journal.index.model
        return not (new.built_in and model and "identity" in model.computation.hashes)
    upgraded = (old.python, old.libraries) != (new.python, new.libraries)
    return old.anchors == new.anchors and (upgraded or not _has_other_code(old, new))


def _has_other_code(old: Declaration, new: Declaration) -> bool:
    return old.model is not None and old.code != new.code  # with no model, it has no code either


def _no_change_in_sight(old: Declaration, new: Declaration) -> bool:
    """Then results that cannot be measured again stay. Under one Python, other code is an edit."""
    is_edited = _has_other_code(old, new) and old.python == new.python
    return not (is_edited or new.anchors) and old.model in (None, new.model)


def _edited_sources(old: Declaration) -> dict[str, str]:
    """A function can read its files in ways that no fingerprint sees, as through `getattr`."""
    now = {source: source_digest(source) for source in old.sources}
    return {source: new for source, new in now.items() if new and new != old.sources[source]}


def _unchecked_caution(
    signal: Signal, old: Declaration, new: Declaration, edited: Mapping[str, str]
) -> str:
    """For results that are kept though they could not be measured again. Empty if none is due."""
    # The fingerprint has read the function's own file, and a library's code is taken as fixed.
    own_file = getattr(inspect.getmodule(signal.measure), "__file__", None)
    files = [Path(source).name for source in edited if source not in (own_file, PACKAGES)]
    remedy = "If what it measures has changed, give the signal another `version`."
    if old.model is None:
        how = "stored with no record of the model or code"
        remedy = "If either has changed, use a new folder."
    elif _has_other_code(old, new):
        how = "measured before an upgrade that hides whether it was edited"
    elif files:
        how = f"measured before a change to {', '.join(files)}"
    else:
        return ""
    return (
        f"Earlier values of {signal.name} were {how}, and their weights are not at hand to "
        f"check them. {remedy}"
    )


def _reproduces(
    journal: Journal,
    key: str,
    signal: Signal,
    meter_for: MeterFor,
    trajectory: Trajectory,
    thorough: bool = False,
) -> bool | None:
    """Whether the first, middle and last results under `key` come out the same again, or all do.

    None if the trajectory has none of the weights that were measured.
    """

    def load(step: int) -> Variables | None:
        try:
            return load_sound(trajectory, step)
        except DamagedCheckpoint:
            return None  # replay names it

    results, verdict, past = journal.results(signal.name), None, None
    measured = _steps_under(journal, signal.name, key)
    at_hand = set(trajectory.steps) - journal.index.damaged.keys()
    steps = sorted(measured.intersection(trajectory.steps))
    if steps and not thorough:
        steps = evenly_spread(steps, _SPOT_CHECKS)
    for step in steps:
        variables = load(step)
        if variables and (record := results.find(key, step, trees.digest(variables))):
            adam = adam_at(signal, trajectory, step, variables)
            snapshot = snapshot_for(signal, variables, step, adam)
            if signal.needs_earlier:
                past = past or Past(journal, signal, variables, at_hand.__contains__, load)
                earlier, _ = past.of(step, variables, measured.__contains__)
                snapshot = {**snapshot, "earlier": earlier}
            (fresh,) = meter_for(snapshot).results([snapshot])
            verdict = _agrees(record, fresh, signal)
            if not verdict:
                break
    return verdict


def _steps_under(journal: Journal, signal: str, key: str) -> set[int]:
    """Those of the folder's training that have a result."""
    results, known = journal.results(signal), journal.index.weights
    return {step for step, weights in known.items() if results.find(key, step, weights)}


def _agrees(stored: Record, fresh: Result, signal: Signal) -> bool:
    def numbers(result: Result) -> dict[Any, Any]:
        arrays = {(a.metric, a.split, a.layer): a.value for a in result.arrays}
        return {row.key(""): row.value for row in result.rows} | arrays

    old, new, built_in = numbers(stored.result()), numbers(fresh), registry.is_ours(signal)
    if built_in and stored.version < version_of(signal):  # it may have gained metrics since
        new = {name: value for name, value in new.items() if name in old}
    slack = _ROUNDING_NEAR_0 if built_in else 0
    return old.keys() == new.keys() and all(
        np.shape(old[name]) == np.shape(new[name])
        and np.allclose(old[name], new[name], rtol=_ROUNDING, atol=slack, equal_nan=True)
        for name in old
    )


def declare_after_use(journal: Journal, signal: Signal, declaration: Declaration) -> None:
    """A signal may import more, or change what it reads, as one that counts its calls does."""
    if not declaration.built_in:
        # A file's digest from before its use stands, since it may have been edited meanwhile.
        used = dataclasses.replace(declaration, sources=users_sources() | declaration.sources)
        journal.declare(used)
        journal.declare(dataclasses.replace(used, code=code_of(signal)))


def version_of(signal: Signal) -> int:
    """For its records. A user's signal has its version in its key, and is never corrected."""
    return corrections.version_number(signal.version) if registry.is_ours(signal) else 1


def needs_correcting(
    journal: Journal, record: Record, signal: Signal, declaration: Declaration
) -> bool:
    """Whether a result predates a correction of its signal, and so is to be measured again."""
    if not declaration.built_in:
        return False
    faults = corrections.faults_in(record, declaration, journal.index.model)
    return any(
        one.version <= version_of(signal) and (one in faults or not one.only_if_shown)
        for one in corrections.since(signal.name, record.version)
    )
