"""The attacker who changes packets: it sends slower, pads its packets and adds a few."""
