"""Zeek connection logs, labelled with ATT&CK tactics."""
