"""A run's `decision` as further outputs of its model, so that an export gives the labels of `predict`."""

from typing import TYPE_CHECKING

from kerasrecipes.inference.predictor import Run
from kerasrecipes.models.layer_names import DECISION, DISTANCE

if TYPE_CHECKING:
    import keras


def add_decision_outputs(run: Run) -> "keras.Model":
    """Add `decision`, which is 1 for each predicted class, and the `distance` that `decision.unknown` thresholds."""
    import keras
    from keras import layers, ops

    from kerasrecipes.models.heads import get_named_outputs

    model, task = run.model, run.task
    if not run.result.decision:
        return model
    if not run.ood_detector:
        decision = layers.Lambda(lambda rows: ops.cast(task.compute_keras_decisions(rows), "float32"), name=DECISION)
        return keras.Model(model.input, [model.output, decision(model.output)])

    cosines = layers.Dense(len(run.ood_detector.directions), use_bias=False, name="familiar_cosines")
    direction = layers.UnitNormalization(name="familiar_direction")(get_named_outputs(model)["embedding"])
    distance = layers.Lambda(lambda rows: 1 - ops.max(rows, axis=1, keepdims=True), name=DISTANCE)(cosines(direction))
    cosines.set_weights([run.ood_detector.directions.T])
    decision = layers.Lambda(
        lambda pair: ops.cast(
            ops.logical_and(task.compute_keras_decisions(pair[0]), pair[1] <= task.max_distance), "float32"
        ),
        name=DECISION,
    )
    return keras.Model(model.input, [model.output, decision([model.output, distance]), distance])
