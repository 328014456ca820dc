"""What the common chain has to do, in NumPy and float64."""

import numpy as np
import scipy.stats


def candidates(logits, top_k, top_p=1.0, min_p=0.0, temp=1.0):
    """The ids that can be drawn, the best first, and their probabilities."""
    logits = np.asarray(logits, np.float64)
    ids = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp(logits[ids] - logits[ids[0]])
    before = (np.cumsum(weights) - weights) / weights.sum()
    ids = ids[((before < top_p) | (top_p >= 1)) & (weights >= min_p) & np.isfinite(logits[ids])]
    weights = np.exp((logits[ids] - logits[ids[0]]) / temp)
    return ids, weights / weights.sum()


def fits(tokens, ids, probabilities):
    """Whether the tokens pass a chi-square test at 1 in 10,000, with the rare ones pooled."""
    counts = np.array([np.count_nonzero(np.asarray(tokens) == token) for token in ids])
    expected = len(tokens) * probabilities
    common = max(1, min(np.count_nonzero(expected >= 5), len(ids) - 1))
    pooled = [np.add.reduceat(values, range(min(common + 1, len(ids)))) for values in (counts, expected)]
    return counts.sum() == len(tokens) and (len(ids) == 1 or scipy.stats.chisquare(*pooled).pvalue > 1e-4)
