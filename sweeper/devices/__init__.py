"""Each kind of device has one folder here, and no other code asks which kind it has.

A kind has two halves. Its `Device` says what it can do, and needs no torch, so the coordinator can
hold one and plan for one that is not here. Its `Backend` acts on it, in the process that trains.
"""
