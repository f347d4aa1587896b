"""Settles what the source leaves open: by running both models, or else by a refusal."""

import itertools
import math
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from keras_rnn.weights.whole_model.converting import Conversion, converted
from keras_rnn.weights.whole_model.matching import Matching, Pair
from keras_rnn.weights.whole_model.parts import Source
from keras_rnn.weights.whole_model.trial import Trial, random_trial

_MOST_ORDERS = 24


def chosen(
    model: Any, source: Source, matching: Matching, as_built: Collection[str], sample: Any
) -> Conversion:
    """Returns a conversion of which no doubt is left, or refuses."""
    if sample is None:
        result = _without_a_sample(model, source, matching, as_built)
    elif source.module is None:
        raise ValueError(
            "`sample_data` needs a source that can run. Pass the PyTorch module itself, after its "
            "load_state_dict, or leave `sample_data` out."
        )
    else:
        result = _with_a_sample(model, source, matching, as_built, sample)
    if result.doubts:
        layers = list(dict.fromkeys(doubt.layer for doubt in result.doubts))
        can_run = sample is None and source.module is not None
        can_run &= not any(doubt.depends_on_input for doubt in result.doubts)
        raise ValueError(
            "\n".join(
                [
                    "Nothing was assigned, since the model may compute something else.",
                    *_listed(result),
                    "If the model is right as it is, pass "
                    + "`sample_data` to have the outputs compared, or " * can_run
                    + f"as_built={[*as_built, *layers]}.",
                ]
            )
        )
    return result


def _without_a_sample(
    model: Any, source: Source, matching: Matching, as_built: Collection[str]
) -> Conversion:
    if matching.guessed:
        raise matching.refusal(matching.guessed)
    result = converted(model, source, matching.pairs, as_built)
    if source.module is None or not (result.doubts or result.assumptions or matching.is_counted):
        return result
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Nobody asked for this run.
        if (trial := random_trial(model, source.module)) is None:
            return result
        best, difference = _best(model, source, matching, as_built, trial)
    if difference <= trial.tolerance:
        return best
    # The model may end in other layers than the module, so only the order of calls counts.
    moved = [pair for pair in next(_orders(matching, trial)) if pair not in matching.pairs]
    if moved and all(trial.time_in_source(pair.found) < math.inf for pair in moved):
        raise matching.refusal(moved)
    return result


def _with_a_sample(
    model: Any, source: Source, matching: Matching, as_built: Collection[str], sample: Any
) -> Conversion:
    trial = Trial(model, source.module, sample)
    result, difference = _best(model, source, matching, as_built, trial)
    in_doubt = {pair.target for pair in matching.guessed}
    guessed = [pair for pair in result.pairs if pair.target in in_doubt]
    if difference <= trial.tolerance:
        if any(trial.time_in_model(pair.target) == math.inf for pair in guessed):
            raise matching.refusal(guessed)
        return result._replace(difference=difference)
    lines = [
        "Nothing was assigned, since on `sample_data` the outputs differ from the module's"
        + (
            f": their shapes are {trial.shapes()}, or they are not finite."
            if difference == math.inf
            else f" by {difference:.1e} of the largest; rounding explains {trial.tolerance:.0e}."
        ),
        *_listed(result),
        "Compare the model with the module's `forward`: activations, pooling, masks, and which "
        "step of a recurrent layer it takes.",
    ]
    lines += [f"It tried names={matching.with_given(guessed)}."] * bool(guessed)
    raise ValueError("\n".join(lines))


def _best(
    model: Any, source: Source, matching: Matching, as_built: Collection[str], trial: Trial
) -> tuple[Conversion, float]:
    """Returns the first conversion that gives the module's outputs, or else the likeliest one."""
    tried: list[tuple[Conversion, float]] = []
    refusals = []
    for pairs in _orders(matching, trial):
        try:
            results = [converted(model, source, pairs, as_built)]
        except ValueError as refusal:  # Another order may fit.
            refusals.append(refusal)
            continue
        if assumed := [one.layer for one in results[0].assumptions]:
            results.append(converted(model, source, pairs, [*as_built, *assumed]))
        for result in results:
            difference = trial.difference(result.updates)
            if difference <= trial.tolerance:
                left = [doubt for doubt in results[0].doubts if doubt.depends_on_input]
                return result._replace(doubts=left, assumptions=[]), difference
            tried = tried or [(result, difference)]
    if not tried:
        raise refusals[0]
    return tried[0]


def _orders(matching: Matching, trial: Trial) -> Iterator[list[Pair]]:
    """Yields pairs by the order of calls, then others for parallel branches or unseen calls."""
    choices = []
    for group in matching.by_order:
        targets = sorted((pair.target for pair in group), key=trial.time_in_model)
        found = sorted((pair.found for pair in group), key=trial.time_in_source)
        orders = [list(zip(targets, found, strict=True)), [pair[:2] for pair in group]]
        is_seen = matching.is_a_chain(targets) and trial.time_in_source(found[-1]) < math.inf
        if group[0] in matching.guessed and not is_seen:
            others = itertools.islice(itertools.permutations(found), _MOST_ORDERS)
            orders += [list(zip(targets, other, strict=True)) for other in others]
        distinct = dict.fromkeys(map(frozenset, orders))
        choices.append([order for order in distinct if order <= matching.fits.keys()])
    for choice in itertools.islice(itertools.product(*choices), _MOST_ORDERS):
        partners = dict(itertools.chain(*choice))
        couples = ((pair.target, partners.get(pair.target, pair.found)) for pair in matching.pairs)
        yield [Pair(*couple, matching.fits[couple]) for couple in couples]


def _listed(result: Conversion) -> list[str]:
    return [f"  {doubt}" for doubt in dict.fromkeys(result.doubts)]
