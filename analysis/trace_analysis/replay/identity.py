"""Which stored results are measurements of this model by this signal."""

import dataclasses
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from trace_analysis.replay.fingerprint import fingerprint
from trace_analysis.replay.meter import Meter, adam_at, snapshot_for
from trace_analysis.replay.sources import source_digest, users_sources
from trace_analysis.signals import registry
from trace_analysis.signals.signal import Signal, evenly_spread
from trace_analysis.signals.study import Study, bounded_batch
from trace_analysis.store import corrections, keys
from trace_analysis.store.journal import Journal
from trace_analysis.store.metrics import Result
from trace_analysis.store.results import Record
from trace_analysis.store.schemas import Declaration, ModelRecord
from trace_jax import Batch, TraceError, Trajectory, trees
from trace_jax.checkpoints.files import DamagedCheckpoint
from trace_jax.checkpoints.trajectory import load_sound
from trace_jax.computation import Program, changed_parts, declared
from trace_jax.models.groups import KINDS, Groups, owners_of
from trace_jax.models.model import Variables
from trace_jax.models.pretrained.model import PretrainedModel, measured_alike
from trace_jax.parameters import free_part, of_free_part
from trace_jax.tracing.sites import sites_in, visiting

PROBE_EXAMPLES = 4
_ROUNDING, _SPOT_CHECKS = 1e-4, 3
MeterFor = Callable[[Variables], Meter]  # given a checkpoint, for its shapes


def _agree(stored: Result, fresh: Result, *, may_gain: bool) -> bool:
    def numbers(result: Result) -> dict[Any, Any]:
        arrays = {(a.metric, a.split, a.layer): a.value for a in result.arrays}
        return {row.key(""): row.value for row in result.rows} | arrays

    old, new = numbers(stored), numbers(fresh)
    # A signal that format 1 had may have gained metrics since, and digits in a loss near 0.
    slack = 2e-6 if may_gain else 0
    return (old.keys() <= new.keys() if may_gain else old.keys() == new.keys()) and all(
        np.shape(old[name]) == np.shape(new[name])
        and np.allclose(old[name], new[name], rtol=_ROUNDING, atol=slack, equal_nan=True)
        for name in old
    )


def _reproduces(
    journal: Journal, key: str, signal: Signal, meter_for: MeterFor, trajectory: Trajectory
) -> bool | None:
    """Whether the first, middle and last results under `key` come out the same again.

    None if the trajectory has none of the weights that were measured.
    """
    results, verdict = journal.results(signal.name), None
    held = journal.index.weights.items()
    steps = sorted({s for s, w in held if results.find(key, s, w)}.intersection(trajectory.steps))
    for step in evenly_spread(steps, _SPOT_CHECKS) if steps else ():
        try:
            variables = load_sound(trajectory, step)
        except DamagedCheckpoint:
            continue  # replay names it
        if record := results.find(key, step, trees.digest(variables)):
            adam = adam_at(signal, trajectory, step, variables)
            snapshot = snapshot_for(signal, variables, step, adam)
            (fresh,) = meter_for(snapshot).results([snapshot])
            verdict = _agree(record.result(), fresh, may_gain=signal.name in keys.ALWAYS_KEYED)
            if not verdict:
                break
    return verdict


def contradicts_format_1(journal: Journal, study: Study, trajectory: Trajectory) -> bool:
    """Format 1 kept no record of a user's model, so the loss that it stored stands witness."""
    old = next(iter(journal.index.declarations.get("performance", ())), None)
    if old is None or old.model is not None:
        return False
    settings = {f"performance.{name}": value for name, value in old.settings.items()}
    (signal,), _ = registry.resolve(["performance"], study.task, settings)
    meter_for = functools.partial(Meter, signal, study, chunk=1)
    return _reproduces(journal, old.key, signal, meter_for, trajectory) is False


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
    hashes = sites and Program(marked, study.like, batch.inputs).traced.hashes
    return [fingerprint([sites, hashes, parts])] * bool(sites or parts)


def _of_pretrained(journal: Journal, model: PretrainedModel, record: ModelRecord) -> ModelRecord:
    """Under the identity that the folder has for it, though its dropout may have changed since."""
    known = journal.index.models
    alike = (old for old in reversed(known.values()) if measured_alike(old.id, record.id))
    record = known.get(record.id) or next(alike, record)
    in_doubt = model.architecture.padding_in_doubt
    return dataclasses.replace(record, exposes=[corrections.PADDING_IN_DOUBT] if in_doubt else [])


def identify_model(journal: Journal, study: Study, trajectory: Trajectory) -> ModelRecord:
    """The folder's record of this model, or a new one."""
    model, grouping = study.model, _grouping(study.model.groups, study)
    if model.identity:
        regrouped = f" {grouping}" * (grouping != _grouping({}, study))
        record = ModelRecord(model.identity + regrouped, declared(model.identity))
        return (
            _of_pretrained(journal, model, record) if isinstance(model, PretrainedModel) else record
        )
    program = _measuring_program(study)
    exposes = [*program.traced.hashes, grouping, *_exposed_parts(study, program.data)]
    alike = [known for known in reversed(journal.index.models.values()) if known.exposes == exposes]
    for known in alike:
        if known.computation.hashes == program.traced.hashes:
            return known
    for known in alike:
        if not changed_parts(known.computation, program.sampled):
            return dataclasses.replace(known, computation=program.sampled)
    contradicts = contradicts_format_1(journal, study, trajectory)
    return ModelRecord(
        fingerprint([program.traced.hashes, exposes]), program.sampled, exposes, contradicts
    )


def code_of(signal: Signal) -> str:
    """Empty for a built-in signal, whose `version` stands for its code."""
    if registry.is_ours(signal):
        return ""
    return fingerprint((signal.measure, signal.prepare, signal.settings))


def version_of(signal: Signal) -> int:
    """For its records. A user's signal has its version in its key, and is never corrected."""
    return corrections.version_number(signal.version) if registry.is_ours(signal) else 1


def needs_correcting(
    journal: Journal, record: Record, signal: Signal, declaration: Declaration
) -> bool:
    lacking = corrections.since(signal.name, record.version) if declaration.built_in else []
    if not (lacking := [one for one in lacking if one.version <= version_of(signal)]):
        return False
    stored = corrections.Stored(record.step, record.rows(), declaration, journal.index.model)
    return any(one.shows(stored) or not one.only_if_shown for one in lacking)


def _new_declaration(journal: Journal, signal: Signal, anchors: Mapping[str, str]) -> Declaration:
    assert journal.index.model is not None
    built_in, code, model = (
        registry.is_ours(signal),
        code_of(signal),
        journal.index.model.id,
    )
    settings = keys.keyed_settings(signal.name, signal.settings, built_in=built_in)
    version = corrections.keyed_version(signal.name, signal.version) if built_in else signal.version
    identity: dict[str, Any] = {
        "version": version,
        "code": code,
        "settings": settings,
        "model": model,
        "anchors": dict(anchors),
    }
    data_hash = journal.folder.manifest().data_hash
    return Declaration(
        name=signal.name,
        key=keys.result_key(signal=signal.name, data_hash=data_hash, **identity),
        built_in=built_in,
        python="" if built_in else sys.implementation.cache_tag,
        sources={} if built_in else users_sources(),
        stages=list(signal.stages),
        plots=[dataclasses.asdict(plot) for plot in signal.plots],
        watch=[dataclasses.asdict(watch) for watch in signal.watch],
        metrics=[dataclasses.asdict(metric) for metric in signal.metrics],
        **identity,
    )


def _edited_sources(old: Declaration) -> dict[str, str]:
    """A function can read its files in ways that no fingerprint sees, as through `getattr`."""
    now = {source: source_digest(source) for source in old.sources}
    return {source: new for source, new in now.items() if new and new != old.sources[source]}


def _note_unchecked(journal: Journal, name: str) -> None:
    text = (
        f"The earlier values of {name} were stored with no record of the model or code, and their "
        "weights are not at hand to check them. If either has changed, use a new folder."
    )
    journal.note_caveats(f"unchecked {name}", [text])


def _could_be(journal: Journal, old: Declaration, new: Declaration) -> bool:
    """Whether nothing on record shows that their results differ."""
    model = journal.index.model
    if old.model is None:
        # Where the model names itself and the signal is ours, format 1's key has already told.
        decided = new.built_in and model is not None and "identity" in model.computation.hashes
        return not decided and journal.index.is_of_current_model(old)
    same_code = old.code == new.code or old.python != new.python
    return same_code and old.anchors == new.anchors and journal.index.is_of_current_model(old)


def declaration_for(
    journal: Journal,
    signal: Signal,
    meter_for: MeterFor,
    trajectory: Trajectory,
    anchors: Mapping[str, str],
) -> Declaration:
    """For the journal's current model, under an earlier key if that key's results still hold.

    Sometimes the record cannot say: it is in format 1, another Python read the signal's code, one
    of the user's files was edited, or the model names other hidden states now. A few results are
    then measured again and compared.
    """
    new = _new_declaration(journal, signal, anchors)
    earlier = [
        old
        for old in journal.index.declarations.get(signal.name, ())
        if old.settings == new.settings and old.version in (None, new.version)
    ]
    alike = {
        old.key: old
        for old in earlier
        if (old.model, old.code, old.anchors) == (new.model, new.code, new.anchors)
    }
    for old in sorted(alike.values(), key=earlier.index, reverse=True):
        edited = _edited_sources(old)
        if not edited or _reproduces(journal, old.key, signal, meter_for, trajectory) is not False:
            return dataclasses.replace(new, key=old.key, sources=old.sources | edited | new.sources)
        new = dataclasses.replace(new, key=keys.variant(new.key, edited))
    if alike or any(record.key == new.key for record in journal.results(signal.name)):
        return new
    for old in reversed({old.key: old for old in earlier}.values()):
        if _could_be(journal, old, new):
            same = _reproduces(journal, old.key, signal, meter_for, trajectory)
            # Live results cannot be made again, so they stay where no change is in sight.
            unchecked = same is None and not anchors and old.model in (None, new.model)
            if unchecked and old.model is None and new.key != old.key:
                _note_unchecked(journal, signal.name)
            if same or unchecked:
                return dataclasses.replace(new, key=old.key)
    return new


def declare_after_use(journal: Journal, signal: Signal, declaration: Declaration) -> None:
    """A signal may import more, or change what it reads, as one that counts its calls does."""
    if not declaration.built_in:
        # A file's digest from before its use stands, since it may have been edited meanwhile.
        used = dataclasses.replace(declaration, sources=users_sources() | declaration.sources)
        journal.declare(used)
        journal.declare(dataclasses.replace(used, code=code_of(signal)))
