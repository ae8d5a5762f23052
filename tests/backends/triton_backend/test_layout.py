"""The index maps of the mma scan's product, run as plain functions over every thread of a team."""

from itertools import product as combinations

import numpy
import pytest

from facts import H200
from ostinato.backends.problem import Problem
from ostinato.backends.triton.mma import layout
from ostinato.backends.triton.mma.teams import possible_teams

THREADS = numpy.arange(256)
SIZES = [(4, 27, "tf32"), (3, 75, "half"), (4, 137, "exact"), (1, 333, "half"), (3, 201, "tf32")]


@pytest.fixture(params=list(combinations(SIZES, [False, True])), ids=str)
def stages(request):
    (gates, hidden, precision), backward = request.param
    problem = Problem(gates, 1, 0, hidden, 0, 1, precision, backward, 0, 0)
    teams = possible_teams(problem, H200)
    assert teams
    return [(problem.stages[0], team.stages[0]) for team in teams]


def test_a_team_holds_each_weight_once(stages):
    for shape, stage in stages:
        held, own = (
            numpy.zeros((shape.product_gates, shape.width, shape.operand_gates, shape.operand_width)),
            stage.product,
        )
        places = range(stage.blocks), range(own.warp_tiles), range(own.warp_chunks), range(own.chunk_width // 16)
        for block, tile, chunk, piece in combinations(*places):
            rank = block % own.reducers
            result = layout.tile_result.fn(layout.first_result.fn(THREADS, own), tile, own)
            gate, unit = layout.weight_row.fn(result, block - rank, own)
            producer, operand_gate = layout.chunk_origin.fn(THREADS, chunk, rank, own.operand_gates, own)
            column = layout.weight_column.fn(THREADS, producer, piece, own)
            for row, offset in combinations(range(2), range(4)):
                index = numpy.stack([gate, unit + row, operand_gate, column + offset])
                exists = (result < own.outputs) & (index[1] < shape.width) & (index[3] < shape.operand_width)
                numpy.add.at(held, tuple(index[:, exists]), 1)
        assert (held == 1).all(), own


def test_a_lane_reads_the_operands_values_that_its_weights_multiply(stages):
    for own in (stage.product for _, stage in stages):
        written = layout.operand_byte.fn(*numpy.mgrid[:8, : own.chunk_width], own)
        assert sorted(written.flat) == list(range(0, own.part_bytes, 2))
        for piece, offset in combinations(range(own.chunk_width // 16), range(4)):
            in_slice = piece * 16 % own.slice_width
            read = layout.lane_byte.fn(THREADS, own) + (piece * 16 - in_slice) * 16 + in_slice // 2 + 2 * offset
            assert (read == written[THREADS % 32 // 4, layout.weight_column.fn(THREADS, 0, piece, own) + offset]).all()


def test_partial_sums_fill_each_inbox_without_overlap(stages):
    for own in (stage.product for _, stage in stages):
        owned, written = own.gates * own.units, []
        for rank, tile, row, column in combinations(range(own.reducers), range(own.warp_tiles), range(2), range(2)):
            result = layout.tile_result.fn(layout.first_result.fn(THREADS, own), tile, own) + row
            line = layout.inbox_source.fn(THREADS // 32, rank, own) * 8 + THREADS % 4 * 2 + column
            byte = line * own.inbox_pitch + result % owned * 4
            written += [*byte[result // owned == own.reducers - 1]]
        source, sequence, result = numpy.mgrid[: own.sources, :8, :owned]
        assert sorted(written) == list((source * own.source_bytes + sequence * own.inbox_pitch + result * 4).flat)
