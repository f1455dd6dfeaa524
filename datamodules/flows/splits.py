"""Find unusable rows and copies, and split the rest so that no feature row is on two sides."""

import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.features.schema import Feature

TRAIN, VAL, TEST, SURROGATE = range(4)
Fingerprints = NDArray[np.uint64]


def unusable(rows: pd.DataFrame, features: Sequence[Feature], clock: str | None) -> NDArray[np.bool_]:
    """Rows with an infinite or missing value. Some copies write -1 for the rates of a flow of no duration."""
    bad = np.zeros(len(rows), bool)
    for feature in features:
        if not feature.categorical:
            values = rows[feature.name].to_numpy()
            bad |= ~np.isfinite(values) | ((values <= 0) if feature.name == clock else False)
    return bad


def fingerprints(rows: pd.DataFrame, features: Sequence[Feature], coarse: bool = False) -> Fingerprints:
    """A hash of each row's features, whatever their order. Checkpoints store these: never change it.

    A coarse hash is shared by rows that differ only in their last digits, which scaling would round away.
    """
    total = np.zeros(len(rows), np.uint64)
    for feature in features:
        if feature.categorical:
            codes, words = pd.factorize(rows[feature.name])
            bits = np.array([zlib.crc32(word.encode()) for word in words], np.uint32)[codes]
        else:
            values = rows[feature.name].to_numpy(np.float32).clip(feature.lowest)
            # Adding zero turns -0.0 into 0.0. Adding 1 to the size rounds as the logarithm of 1 + x does.
            bits = (values + (np.copysign(1, values + 0) if coarse else np.float32(0))).view(np.uint32)
            bits = (bits + np.uint32(128)) >> np.uint32(8) if coarse else bits
        total += mixed(bits.astype(np.uint64) | np.uint64(zlib.crc32(feature.name.encode()) << 32))
    return total


def encoded_hashes(rows: NDArray[np.float32]) -> Fingerprints:
    """A hash of each model row's bytes."""
    odd = mixed(np.arange(1, rows.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.concatenate(
        [part.view(np.uint32) @ odd for part in np.array_split(rows, 1 + len(rows) // 4096)]
    )


def mixed(values: Fingerprints) -> Fingerprints:
    """The SplitMix64 finaliser: every input bit moves every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def with_labels(prints: Fingerprints, labels: NDArray[np.integer]) -> Fingerprints:
    """A hash of each pair of features and label."""
    return mixed(prints + labels.astype(np.uint64))


def copies(hashes: Fingerprints) -> NDArray[np.bool_]:
    """Every occurrence of a hash but its first."""
    return pd.Series(hashes).duplicated().to_numpy()


def conflicting(prints: Fingerprints, labels: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Rows whose features also occur under another label."""
    distinct = prints[~copies(with_labels(prints, labels))]
    return pd.Series(prints).isin(distinct[copies(distinct)]).to_numpy()


def stratified_parts(
    groups: Fingerprints, labels: NDArray[np.integer], shares: Sequence[float], seed: int
) -> NDArray[np.int8]:
    """Each row's part, such that a group stays together and each class is divided in the given shares.

    A group with several labels is divided with its rarest. The order of the rows makes no difference.
    """
    keys, group_of = np.unique(mixed(groups + np.uint64(seed % 2**64)), return_inverse=True)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    stratum = np.full(len(keys), len(rarity))
    np.minimum.at(stratum, group_of, rarity[labels])
    parts = np.empty(len(keys), np.int8)
    for rank in np.unique(stratum):
        members = np.flatnonzero(stratum == rank)
        sizes = [max(1, round(share * len(members))) if share else 0 for share in shares]
        sizes[TRAIN] = max(1, len(members) - sum(sizes[1:]))
        parts[members] = np.repeat(np.arange(len(shares)), sizes)[: len(members)]
    return parts[group_of]
