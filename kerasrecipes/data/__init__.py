"""From a source to labelled, split examples, and from those to pixels. Imports no Keras."""
