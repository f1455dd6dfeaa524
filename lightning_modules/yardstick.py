"""LightGBM on a detector's own split: how much clean accuracy these rows allow."""

from collections.abc import Sequence
from typing import Any

import torch

from attacks.scores import scores
from datamodules.batches import FlowBatch

_ROUNDS, _PATIENCE = 300, 10


def yardstick(parts: dict[str, FlowBatch], classes: Sequence[str], seed: int) -> dict[str, Any]:
    """Clean test scores of trees that stop on the validation rows: plain, and with classes balanced."""
    import lightgbm  # slow to import

    settings = {
        "objective": "multiclass",
        "num_class": len(classes),
        "lambda_l2": 1.0,  # without it, the leaves of a rare class diverge
        "seed": seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": torch.get_num_threads(),
        "verbosity": -1,
    }
    counts, test, results = parts["train"].labels.bincount(), parts["test"], {}
    for name, weights in (
        ("lightgbm", torch.ones(len(counts))),
        ("lightgbm_balanced", counts.float().mean() / counts),
    ):
        train, val = (
            lightgbm.Dataset(features.numpy(), labels.numpy(), weight=weights[labels].numpy())
            for features, labels in (parts["train"], parts["val"])
        )
        stopping = lightgbm.early_stopping(_PATIENCE, verbose=False, min_delta=1e-4)
        trees = lightgbm.train(settings, train, _ROUNDS, [val], callbacks=[stopping])
        predictions = torch.from_numpy(trees.predict(test.features.numpy())).argmax(1)
        results[name] = scores(predictions, test.labels, classes)
    return results
