"""The scan in Gluon, from Ampere on: weights in registers, exchange inside a block, inside a cluster or through L2.

Two kinds of value meet here. The cell works on tensors [sequences, units]. Products and exchanges work on scalars
that differ from thread to thread, as in CUDA, because their sizes are not powers of two.
"""
