"""Packets: their simulator and the flow meter."""
