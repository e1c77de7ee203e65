"""The linear probe that an expert fits to frozen features."""

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

STRENGTHS = 0.003, 0.03, 0.3  # inverse, as C


def score_refitted_probe(features, labels, splits):
    """Choose a strength on the validation split, refit on all but the test split, and return the test accuracy."""
    train, validation, test = ((features[splits == s], labels[splits == s]) for s in ("train", "validation", "test"))
    probes = (make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / c, max_iter=300)) for c in STRENGTHS)
    chosen = max((probe.fit(*train) for probe in probes), key=lambda probe: probe.score(*validation))
    return chosen.fit(features[splits != "test"], labels[splits != "test"]).score(*test)
