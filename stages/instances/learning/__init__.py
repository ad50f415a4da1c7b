"""Learns the instance head from unlabelled photographs, by pasting their objects into crowds."""
