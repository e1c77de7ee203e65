"""The names by which layers are found in a model. They are stored in model.keras, so changing one breaks stored runs.

Templates take their fields through `str.format`. Names that nothing looks up are not listed.
"""

import re

PIXELS = "pixels"  # the input, also of an export
NORMALIZATION = "normalisation"  # the mean and deviation of a published backbone
LOGITS = "logits"
PROBABILITIES = "probabilities"  # a classifier's output, also of an export
VALUE = "value"  # a regression's output, also of an export
DECISION = "decision"  # an export's output: 1 for each predicted class
DISTANCE = "distance"  # an export's output, which `decision.unknown` thresholds
VALUE_FRACTION = "value_share"  # the sigmoid of a regression with limits

POOLED_TOKEN = "pooled_token"  # a transformer's class token, as the input of a head
ATTENTION_NORM_SUFFIX = "_attention_norm"  # the first layer of each transformer block

TOKENS = "tokens"  # the input of an attention head
BLOCK_TOKENS = "tokens_{block}"  # the prefix of the layers that select one backbone block's tokens
PATCH_SEQUENCE = f"{BLOCK_TOKENS}_row"  # its input has the shape of the token grid

HEAD = "head"
HEAD_FIRST_TOKENS = "head_first_tokens"
HEAD_EMBEDDING = "head_summary"
HEAD_BLOCK = "head_block_{block}"  # the prefix of the layers that pool one block's tokens
HEAD_QUERIES = f"{HEAD_BLOCK}_queries"
HEAD_ATTENTION = f"{HEAD_BLOCK}_attention"
HEAD_POOLING = "head_pooling"
HEAD_DENSE = "head_dense_{index}"
HEAD_BATCH_NORM = "head_batch_norm_{index}"
HEAD_DROPOUT = "head_dropout_{index}"
STANDARDIZE_SUFFIX = "_standardize"  # after HEAD or HEAD_BLOCK


def _compile_templates(*templates: str) -> re.Pattern[str]:
    """Return a pattern that matches any of `templates`, with a number in each field."""
    return re.compile("|".join(template.format(block=r"\d+", index=r"\d+") for template in templates))


_STANDARDIZE_LAYERS = HEAD + STANDARDIZE_SUFFIX, HEAD_BLOCK + STANDARDIZE_SUFFIX
QUERIES_PATTERN = _compile_templates(HEAD_QUERIES)
ATTENTION_PATTERN = _compile_templates(HEAD_ATTENTION)
# The layers that can be the first of a head or that hold its weights.
HEAD_PATTERN = _compile_templates(
    LOGITS, HEAD_FIRST_TOKENS, HEAD_QUERIES, HEAD_DENSE, HEAD_BATCH_NORM, HEAD_DROPOUT, *_STANDARDIZE_LAYERS
)
# The layers that stay in float32 under mixed precision.
FLOAT32_PATTERN = _compile_templates(LOGITS, PROBABILITIES, VALUE_FRACTION, VALUE, *_STANDARDIZE_LAYERS)
