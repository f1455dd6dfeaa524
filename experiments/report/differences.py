"""Compare two methods seed by seed."""

import math

import pandas as pd


def paired_differences(figures: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """For each figure, the mean of its difference from the reference, and Student's 95% interval for that.

    Both tables have a row for each seed. A seed counts only where both have it; one alone gives no interval.
    """
    from scipy.special import stdtrit

    differences = (figures - reference).reindex(columns=figures.columns)
    count, mean = differences.count(), differences.mean()
    margin = stdtrit(count - 1, 0.975) * differences.std() / count.map(math.sqrt)
    table = pd.DataFrame({"seeds": count, "difference": mean, "low": mean - margin, "high": mean + margin})
    return table[count > 0]
