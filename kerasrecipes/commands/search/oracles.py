"""KerasTuner's oracles, queried for one point at a time.

Each query creates a new oracle. Their state files are unused: they are not written atomically, so SIGKILL can corrupt
them.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Collection
from typing import Any

import keras_tuner
import numpy as np
from keras_tuner import oracles
from keras_tuner.engine.trial import Trial as OracleTrial
from sklearn.exceptions import ConvergenceWarning

from kerasrecipes.commands.search.space import Space
from kerasrecipes.commands.search.state import SearchState

Point = dict[str, Any]  # a coordinate for each key of the space; Hyperband adds keys of its own
PointSet = Collection[tuple[float, ...]]  # the coordinates of all earlier proposals

FULL_BUDGET = 9  # Hyperband's "epochs" are ninths of each phase's own
RANDOM_POINTS_PER_KEY = 3  # before a Bayesian search has enough to fit
CANDIDATE_COUNT = 2000


def propose_point(space: Space, state: SearchState) -> Point | None:
    """Return the next point to try, or None if the space is exhausted."""
    tuner = state.search["tuner"]
    if tuner == "grid":
        # GridSearchOracle can't be resumed, and leaves other workers idle until a trial ends.
        grid = itertools.product(*(range(dimension.size or 0) for dimension in space.values()))
        coordinates = next(itertools.islice(grid, len(state.proposals), None), None)
        return dict(zip(space, coordinates, strict=True)) if coordinates else None
    settings = _create_oracle_settings(space, state.recipe["seed"])
    tried = {_get_coordinates(space, proposal.point) for proposal in state.proposals}
    if tuner == "hyperband":
        point = _propose_hyperband(settings, state)
        # A bracket starts from new points while there are any. A small space then repeats, to reach a full budget.
        return point if point["tuner/round"] else point | (_propose_random(space, settings, tried) or {})
    if tuner == "bayesian" and sum(_list_finished(state)) >= RANDOM_POINTS_PER_KEY * len(space):
        return _propose_bayesian(space, settings, state, tried)
    return _propose_random(space, settings, tried)


def get_epoch_fraction(point: Point) -> float:
    """Return the fraction of its epochs that each phase trains for at `point`."""
    return point.get("tuner/epochs", FULL_BUDGET) / FULL_BUDGET


def get_round(point: Point) -> tuple[int | None, int | None]:
    """Return Hyperband's bracket and round at `point`. They are None for the other tuners."""
    return point.get("tuner/bracket"), point.get("tuner/round")


def _create_oracle_settings(space: Space, seed: int) -> dict[str, Any]:
    parameters = keras_tuner.HyperParameters()
    for key, dimension in space.items():
        if dimension.size:
            parameters.Int(key, 0, dimension.size - 1)
        else:
            parameters.Float(key, 0, 1)
    # KerasTuner treats 0 as unseeded and increments its seed, so adjacent seeds would draw the same values.
    oracle_seed = int(np.random.default_rng(seed).integers(1, 2**31))
    return {"objective": keras_tuner.Objective("rank", "max"), "hyperparameters": parameters, "seed": oracle_seed}


def _get_coordinates(space: Space, point: Point) -> tuple[float, ...]:
    return tuple(point[key] for key in space)


def _list_finished(state: SearchState) -> list[bool]:
    return [bool(state.trials[proposal.trial - 1].report) for proposal in state.proposals]


def _rank_proposals(state: SearchState) -> list[int]:
    """Return each proposal's rank. Unlike scores, ranks include the tie-break and are robust to a diverged loss.

    A failed or unfinished proposal ranks last.
    """
    ranks = {trial.number: rank for rank, trial in enumerate(reversed(state.rank_trials()), 1)}
    return [ranks.get(proposal.trial, 0) for proposal in state.proposals]


def _propose_random(space: Space, settings: dict[str, Any], tried: PointSet) -> Point | None:
    """Return the first point of the seeded sequence that is not in `tried`."""
    if len(tried) >= math.prod(dimension.size or math.inf for dimension in space.values()):
        return None
    oracle = oracles.RandomSearchOracle(**settings)
    draws = (oracle.populate_space(str(draw))["values"] for draw in itertools.count())
    return next(point for point in draws if _get_coordinates(space, point) not in tried)


def _propose_bayesian(space: Space, settings: dict[str, Any], state: SearchState, tried: PointSet) -> Point | None:
    """Return the untried random candidate with the highest upper confidence bound in the oracle's Gaussian process.

    The oracle's own 21 fits and 50 descents take longer than a trial, and may return a point in `tried`.
    """
    oracle = oracles.BayesianOptimizationOracle(alpha=0.05, **settings)  # scores on a few hundred images are noisy
    parameters = oracle.get_space().space

    def encode_point(point: Point) -> list[float]:
        """Encode a choice as the centre of its interval, since the gaps between choices would look unexplored."""
        return [parameter.value_to_prob(point[parameter.name]) for parameter in parameters]

    # An unfinished point gets the mean rank, which steers the rest of its batch to other points.
    ranks, is_finished = np.array(_rank_proposals(state)), _list_finished(state)
    targets = np.where(is_finished, ranks, ranks[is_finished].mean())
    # On few points an unbounded length scale collapses, and the search stays near its best point.
    regressor = oracle.gpr.set_params(n_restarts_optimizer=1, kernel__length_scale_bounds=(0.2, 3))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regressor.fit([encode_point(proposal.point) for proposal in state.proposals], targets)
    samples = np.random.default_rng([oracle.seed, len(state.proposals)]).random((CANDIDATE_COUNT, len(space)))
    candidates = [
        {parameter.name: parameter.prob_to_value(quantile) for parameter, quantile in zip(parameters, row, strict=True)}
        for row in samples.tolist()
    ]
    mean, deviation = regressor.predict(list(map(encode_point, candidates)), return_std=True)
    points = (candidates[row] for row in np.argsort(-mean - oracle.beta * deviation))
    return next((point for point in points if _get_coordinates(space, point) not in tried), None)


def _propose_hyperband(settings: dict[str, Any], state: SearchState) -> Point:
    """Return Hyperband's next point, and update the brackets in `state.oracle`."""
    oracle = oracles.HyperbandOracle(max_epochs=FULL_BUDGET, hyperband_iterations=2**31, **settings)
    if state.oracle:
        # With `tried_so_far`, the oracle stops when a small space is exhausted.
        oracle.set_state(copy.deepcopy(state.oracle) | {"tried_so_far": []})
    for index, (proposal, rank) in enumerate(zip(state.proposals, _rank_proposals(state), strict=True)):
        values = keras_tuner.HyperParameters()
        values.values = dict(proposal.point)
        status = "COMPLETED" if state.trials[proposal.trial - 1].report else "RUNNING"
        trial = OracleTrial(values, str(index), status)
        trial.score = rank
        oracle.trials[trial.trial_id] = trial
    point = oracle.populate_space(str(len(state.proposals)))["values"]
    state.oracle = oracle.get_state()
    return point
