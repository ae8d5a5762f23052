"""What happens at a step apart from the product, written once for every scan kernel.

`forward` and `backward` have the same functions, and a scan calls those of `Stage.step`:

    unit_values   values for each unit that last the whole scan: biases, or the sums of their gradients
    sources       addresses that a step reads
    prepare       whatever does not need the product, and so runs before the wait for it
    advance       from the product to the new states, the next operand, and the step's results
    write         store the results
    blank_results those of a step in the padding

All of it is elementwise over a column of sequences and a row of units, so it serves Triton and Gluon alike.
The exception is a cell that reduces across the units: see `reduction`.
"""
