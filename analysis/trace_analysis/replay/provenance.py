"""Which stored results are measurements of this model by this signal.

A model or a signal has a record: the hash of the model's operations, or the signal's version,
settings and fingerprint. Another record is another thing, whose results go under another key. The
same record is the same model or built-in signal, but a user's signal can read what no record shows.
So for that, and wherever else records cannot tell, a few stored results are measured again and
compared. Nothing is ever deleted, so going back finds the old results.

`lineage` answers the same question for checkpoints.
"""

import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from trace_analysis.replay.fingerprint import PACKAGES, fingerprint, source_digest, users_sources
from trace_analysis.replay.meter import Meter
from trace_analysis.replay.spot_checks import MeterFor, reproduces, steps_under
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal
from trace_analysis.signals.study import Study, bounded_batch
from trace_analysis.store import corrections
from trace_analysis.store.journal import Journal
from trace_analysis.store.results import Record
from trace_analysis.store.schemas import (
    Declaration,
    ModelRecord,
    keyed_settings,
    result_key,
    variant_key,
)
from trace_jax import Batch, TraceError, Trajectory
from trace_jax.computation import Program, library_versions
from trace_jax.computation_record import changed_parts, declared
from trace_jax.models.huggingface import PretrainedModel, measured_alike
from trace_jax.models.model import Variables
from trace_jax.models.parts import KINDS, Groups, owners_of
from trace_jax.tracing.sites import sites_in, visiting
from trace_jax.trees import free_part, of_free_part

PROBE_EXAMPLES = 4  # in the batch that a model's operations are recorded on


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
    return reproduces(journal, old.key, signal, meter_for, trajectory) is False


def declaration_for(
    journal: Journal,
    signal: Signal,
    meter_for: MeterFor,
    trajectory: Trajectory,
    anchors: Mapping[str, str],
    *,
    live: bool = False,
) -> Declaration:
    """For the journal's current model, under an earlier key if that key's results still hold.

    Results that followed a variable as it changed are of no one signal, so only a `live`
    measurement adds to them.
    """
    new = _new_declaration(journal, signal, anchors)
    history = journal.index.declarations.get(signal.name, ())
    mixed = {old.key for old in history if old.changed_midway and not live}
    check = functools.partial(reproduces, signal=signal, meter_for=meter_for, trajectory=trajectory)
    refuted: dict[str, dict[str, str]] = {}  # by key, the edited sources that may be why
    for old in _candidates(journal, new):
        has_same_record = _record_of(old) == _record_of(new)
        if has_same_record and new.built_in:
            return _under_key_of(old, new, {})
        edited = _edited_sources(old) if has_same_record else {}
        looks_the_same = has_same_record and not edited
        # Another fingerprint may be an edit that shows at only a few steps, so all are checked.
        thorough = _has_other_code(old, new)
        holds = old.key not in mixed and check(
            journal, old.key, thorough=thorough, may_be_noise=looks_the_same
        )
        # After a change, older results are trusted unchecked only if their files have come back.
        is_likely = has_same_record or _no_change_in_sight(old, new)
        if refuted:
            is_likely = looks_the_same and all(refuted.values())
        if holds or (holds is None and is_likely):
            has_gaps = steps_under(journal, signal.name, old.key).difference(trajectory.steps)
            unchecked = holds is None or (thorough and has_gaps)
            caution = _unchecked_caution(signal, old, new, edited) if unchecked else ""
            return _under_key_of(old, new, old.sources | edited if has_same_record else {}, caution)
        refuted[old.key] = edited
    while not new.built_in and new.key in refuted:
        new = dataclasses.replace(new, key=variant_key(new.key))
    return new


def _under_key_of(
    old: Declaration, new: Declaration, sources: dict[str, str], caution: str = ""
) -> Declaration:
    return dataclasses.replace(
        new, key=old.key, sources=sources | new.sources, caution=caution or old.caution
    )


def _new_declaration(journal: Journal, signal: Signal, anchors: Mapping[str, str]) -> Declaration:
    assert journal.index.model is not None
    built_in, version = registry.is_ours(signal), _full_version(signal)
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


def _full_version(signal: Signal) -> str:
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
