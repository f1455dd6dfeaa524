"""Packets: the capture reader, the simulator and the flow meter."""
