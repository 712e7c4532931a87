"""Experts for which the device has no room. They stay in their files, and the host keeps as many as it can."""
