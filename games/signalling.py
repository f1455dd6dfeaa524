"""The zero-trust signalling game of "Game-Theoretic Secure Socket Transmission with a Zero Trust Model"."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_LEAST_RATIO = 1e-9  # with alpha = 1, one ordinary packet would otherwise rule out an attacker for good


class Action(IntEnum):
    ACCEPT = 0
    CHALLENGE = 1
    BLOCK = 2


@dataclass(frozen=True)
class Signalling:
    """How the server's belief that an agent is malicious moves, and what it then does (Eq. 11 to 13).

    A packet's signal is whether its score passes the threshold. A legitimate agent's does so at the
    calibrated false-alarm rate.

    Args:
        alpha: Trust in the anomaly score (Eq. 12): the share of a malicious agent's packets that are
            anomalous. The others are as likely to be flagged as anyone's.
        prior: The belief in an agent that has not been seen before.
        drift: The chance at each packet that an agent's type is drawn anew. It keeps the belief away from 0
            and 1, so that an agent can lose trust and regain it.
        accept: The utility of accepting a legitimate agent, and of accepting a malicious one.
        challenge: The same for a challenge.
        block: The same for a block.
    """

    alpha: float = 0.5
    prior: float = 0.01
    drift: float = 0.001
    accept: tuple[float, float] = (0.0, -10.0)
    challenge: tuple[float, float] = (-2.0, -2.0)
    block: tuple[float, float] = (-100.0, 0.0)

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise ValueError("alpha must lie between 0 and 1.")
        if not (0 < self.prior < 1 and 0 < self.drift < 1):
            raise ValueError("prior and drift must be above 0 and below 1.")
        legitimate, malicious = np.diff([self.accept, self.challenge, self.block], axis=0).T
        if not ((legitimate < 0).all() and (malicious > 0).all() and np.less(*self.boundaries)):
            raise ValueError("The utilities must make accept, challenge and block each best at some belief.")

    @property
    def boundaries(self) -> tuple[float, float]:
        """The beliefs above which a challenge beats accepting, and a block beats a challenge (Eq. 13)."""
        loss, gain = np.diff([self.accept, self.challenge, self.block], axis=0).T
        challenge, block = (loss / (loss - gain)).tolist()
        return challenge, block

    def likelihood_ratios(self, false_alarms: ArrayLike, overlap: int = 1) -> tuple[Floats, Floats]:
        """Malicious over legitimate likelihood (Eq. 12), of an ordinary packet and of a flagged one.

        Args:
            false_alarms: The share of legitimate packets that are flagged.
            overlap: How many scores one packet enters. They share its evidence, so that it counts once.
        """
        rate = np.maximum(false_alarms, _LEAST_RATIO)
        ordinary = np.full_like(rate, max(1 - self.alpha, _LEAST_RATIO))
        return ordinary ** (1 / overlap), (self.alpha / rate + 1 - self.alpha) ** (1 / overlap)

    def update(self, belief: float, ratio: float) -> float:
        """The belief after one more packet with this likelihood ratio (Eq. 11)."""
        belief += self.drift * (self.prior - belief)
        return belief * ratio / (belief * ratio + 1 - belief)

    def decide(self, beliefs: ArrayLike) -> NDArray[np.intp]:
        """The `Action` of highest expected utility at each belief."""
        return np.searchsorted(self.boundaries, np.asarray(beliefs))

    def block_rate(self, flag_rate: Floats, false_alarms: Floats, packets: int) -> Floats:
        """The chance that a new agent is blocked on its first packets, taken together (Eq. 24 and 25).

        Args:
            flag_rate: The chance that each of its packets is flagged.
            false_alarms: That chance for a legitimate agent.
            packets: How many independent packets the decision rests on.
        """
        from scipy.special import bdtrc, logit

        ordinary, flagged = np.log(self.likelihood_ratios(false_alarms))
        needed = logit(self.boundaries[1]) - logit(self.prior) - packets * ordinary
        most_allowed = np.floor(needed / np.maximum(flagged - ordinary, _LEAST_RATIO)).clip(-1, packets)
        rate: Floats = bdtrc(most_allowed, packets, flag_rate)
        return rate
