"""The NVIDIA instructions that Gluon 3.6 has no operation for.

Each runs once in every thread, on scalars or on tensors with one element a thread. Data moves as tuples of one,
two or four 32-bit words, and shared memory is addressed by 32-bit integers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ostinato.backends.triton.language import MAX_POLLS, Value, Values

# One try suspends the thread for a while, so this many take minutes; only a broken launch waits that long.
MAX_BARRIER_TRIES = gl.constexpr(1 << 28)
MAX_BARRIER_TESTS = gl.constexpr((1 << 32) - 1)  # a test takes tens of cycles, so these take about a minute
# Of a warp. With 32, compute-sanitizer can follow the handovers: it credits an arrival to its own thread alone.
ARRIVING_LANES = gl.constexpr(1)


@gluon.constexpr_function
def _vector(first: int, words: int) -> str:
    return "{" + ", ".join([f"${first + word}" for word in range(words)]) + "}"


@gluon.constexpr_function
def _type(words: int) -> str:
    return f".v{words}.b32" if words > 1 else ".b32"


@gluon.constexpr_function
def _if_set(operand: int, instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, ${operand}, 0; @p {instruction}; }}"


@gluon.constexpr_function
def _constraints(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)


@gluon.constexpr_function
def _repeated(dtype: gl.dtype, count: int) -> tuple[gl.dtype, ...]:
    return (dtype,) * count


@gluon.jit
def _run(INSTRUCTION: gl.constexpr, operands: Values, IS_PURE: gl.constexpr = False) -> Value:
    """An instruction's operands start at $1. Its result, if it has one, is the integer $0."""
    return gl.inline_asm_elementwise(INSTRUCTION, _constraints(1, len(operands)), operands, gl.int32, IS_PURE, 1)


@gluon.jit
def thread_index() -> Value:
    return _run("mov.u32 $0, %tid.x;", (), IS_PURE=True) & 511


@gluon.jit
def warp_index() -> Value:
    """The shuffle tells the assembler that all lanes agree, so that branches on this cost it no care."""
    return _run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", (thread_index() // 32,)) & 15


@gluon.jit
def opaque(value: Value) -> Value:
    """Hides which bits are zero. LLVM would turn `value + constant` into an `or`, which no address can absorb."""
    return _run("mov.b32 $0, $1;", (value,), IS_PURE=True)


@gluon.jit
def pinned(value: Value) -> Value:
    """An integer that LLVM cannot foresee, so that what is computed from it stays in its loop or branch."""
    return _run("mov.b32 $0, $1;", (gl.to_tensor(value),))


@gluon.jit
def unforeseen_zero() -> Value:
    """Hidden from the assembler too, which would see through `pinned`. All lanes of the warp must ask together."""
    return max_in_warp(-(thread_index() % 32))


@gluon.jit
def keep_rolled() -> None:
    """As a loop's first statement, this keeps the assembler from unrolling it."""
    _run('.pragma "nounroll";', ())


@gluon.jit
def compute_here(values: Values) -> None:
    """LLVM would move what makes these floats past a later branch, to just before their use."""
    for index in gl.static_range(len(values)):
        _run("// $1", (values[index],))


@gluon.jit
def shared_base() -> Value:
    """The address of Triton's shared memory, and so of the kernel's only allocation."""
    return _run("mov.u32 $0, global_smem;", (), IS_PURE=True)


@gluon.jit
def trap() -> None:
    _run("trap;", ())


@gluon.jit
def load_shared(address: Value, WORDS: gl.constexpr, DTYPE: gl.constexpr) -> Values:
    INSTRUCTION: gl.constexpr = "ld.shared" + _type(WORDS) + " " + _vector(0, WORDS) + f", [${WORDS}];"
    return gl.inline_asm_elementwise(INSTRUCTION, _constraints(WORDS, 1), [address], _repeated(DTYPE, WORDS), False, 1)


@gluon.jit
def store_shared(address: Value, words: Values, enabled: Value) -> None:
    INSTRUCTION: gl.constexpr = "st.shared" + _type(len(words)) + " [$2], " + _vector(3, len(words))
    _run(_if_set(1, INSTRUCTION), (gl.to_tensor(enabled).to(gl.int32), address) + words)


@gluon.jit
def store_shared_half(address: Value, word: Value) -> None:
    _run("st.shared.b16 [$1], $2;", (address, word))


@gluon.jit
def load_global_vector(pointer: Value, enabled: Value) -> Values:
    """Four words, or zeros where not enabled. Not `.nc`, since an early kernel runs while they are written."""
    ZEROS: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; "
    INSTRUCTION: gl.constexpr = ZEROS + _if_set(4, "ld.global.v4.b32 {$0, $1, $2, $3}, [$5]")
    operands = (enabled.to(gl.int32), pointer)
    return gl.inline_asm_elementwise(INSTRUCTION, "=&r,=&r,=&r,=&r,r,l", operands, _repeated(gl.int32, 4), False, 1)


@gluon.jit
def load_relaxed(pointer: Value) -> Values:
    """Four words as other blocks have stored them."""
    INSTRUCTION: gl.constexpr = "ld.relaxed.gpu.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,=r,=r,=r,l", [pointer], _repeated(gl.int32, 4), False, 1)


@gluon.jit
def reload_relaxed(pointer: Value, words: Values, enabled: Value) -> Values:
    """As `load_relaxed`, or `words` again where not enabled."""
    INSTRUCTION: gl.constexpr = _if_set(4, "ld.relaxed.gpu.global.v4.b32 {$0, $1, $2, $3}, [$5]")
    operands = (enabled.to(gl.int32), pointer) + words
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,=r,=r,=r,r,l,0,1,2,3", operands, _repeated(gl.int32, 4), False, 1)


@gluon.jit
def store_relaxed(pointer: Value, words: Values, enabled: Value) -> None:
    INSTRUCTION: gl.constexpr = "st.relaxed.gpu.global" + _type(len(words)) + " [$2], " + _vector(3, len(words))
    operands = (enabled.to(gl.int32), pointer) + words
    gl.inline_asm_elementwise(_if_set(1, INSTRUCTION), "=r,r,l" + ",r" * len(words), operands, gl.int32, False, 1)


@gluon.jit
def pack_halves(low: Value, high: Value, FORMAT: gl.constexpr) -> Value:
    """Round two floats into one word of "f16" or "bf16" values."""
    INSTRUCTION: gl.constexpr = f"cvt.rn.{FORMAT}x2.f32 $0, $2, $1;"
    return _run(INSTRUCTION, (low, high), IS_PURE=True)


@gluon.jit
def from_lane(value: Value, FLIPPED: gl.constexpr) -> Value:
    """What the lane holds whose number differs in these bits."""
    INSTRUCTION: gl.constexpr = f"shfl.sync.bfly.b32 $0, $1, {FLIPPED}, 31, -1;"
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def from_first_of_16(value: Value) -> Value:
    """What the first lane of this half of the warp holds."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 0x101F, -1;", "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def max_in_warp(value: Value) -> Value:
    return _run("redux.sync.max.s32 $0, $1, -1;", (value,))


@gluon.jit
def as_words(halves: Value) -> Value:
    """Keep each pair of 16-bit values in its one register, so that nothing touches a load before its use."""
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [halves], gl.int32, True, 2)


@gluon.jit
def as_halves(words: Value, DTYPE: gl.constexpr) -> Value:
    """Undoes `as_words`."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], DTYPE.value, False, 2)


@gluon.jit
def ballot(condition: Value) -> Value:
    """A bit for each lane."""
    INSTRUCTION: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return _run(INSTRUCTION, (condition.to(gl.int32),))


@gluon.jit
def any_in_warp(condition: Value) -> Value:
    return ballot(condition) != 0


@gluon.jit
def any_in_warps_part(conditions: Value) -> Value:
    """Over this warp's elements of a tensor, as a scalar. Gluon's own reduction would join all warps at a barrier."""
    _run("{ .reg .b32 found; mov.b32 found, 0;", ())
    _run("or.b32 found, found, $1;", (conditions.to(gl.int32),))
    return any_in_warp(_run("mov.b32 $0, found; }", ()))


@gluon.jit
def fence() -> None:
    _run("fence.acq_rel.gpu;", ())


@gluon.jit
def mma(weights: Values, operand: Values, sums: Values, FORMAT: gl.constexpr) -> Values:
    """16 x 16 weights times a 16 x 8 operand. With g = lane / 4 and q = lane % 4, a lane holds:

    weights  rows (g, g + 8, g, g + 8) at depths (2q, 2q, 2q + 8, 2q + 8), two adjacent depths a word
    operand  column g at depths (2q, 2q + 8), likewise
    sums     (row g, column 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1)
    """
    NAME: gl.constexpr = f"mma.sync.aligned.m16n8k16.row.col.f32.{FORMAT}.{FORMAT}.f32 "
    INSTRUCTION: gl.constexpr = NAME + "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    operands = weights + operand + sums
    return gl.inline_asm_elementwise(INSTRUCTION, _constraints(4, 10), operands, _repeated(gl.float32, 4), False, 1)


@gluon.jit
def _in_block(address: Value, rank: Value) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    return _run("mapa.shared::cluster.u32 $0, $1, $2;", (address, rank), IS_PURE=True)


@gluon.jit
def init_barrier(barrier: Value, arrivals: Value, enabled: Value) -> None:
    _run(_if_set(1, "mbarrier.init.shared.b64 [$2], $3"), (enabled.to(gl.int32), barrier, arrivals))


@gluon.jit
def sync_warp() -> None:
    _run("bar.warp.sync -1;", ())


@gluon.jit
def arrive_as_warp(barrier: Value) -> None:
    """One arrival that releases what all lanes have done."""
    sync_warp()
    arrives = thread_index() % 32 < ARRIVING_LANES
    _run(_if_set(1, "mbarrier.arrive.shared.b64 _, [$2]"), (arrives.to(gl.int32), barrier))


@gluon.jit
def set_registers(COUNT: gl.constexpr) -> None:
    """Change a warpgroup's registers from the 128 that every thread starts with."""
    if COUNT != 128:
        _run("setmaxnreg." + ("inc" if COUNT > 128 else "dec") + f".sync.aligned.u32 {COUNT};", ())


@gluon.jit
def cluster_barrier() -> None:
    _run("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;", ())


@gluon.constexpr_function
def _sends(messages: int, words: int) -> str:
    name = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" + _type(words)
    sends = ""
    for first in range(2, 2 + messages * (2 + words), 2 + words):
        data = _vector(first + 2, words) if words > 1 else f"${first + 2}"
        sends += f"{name} [${first}], {data}, [${first + 1}]; "
    return "{ .reg .pred p; setp.eq.b32 p, $1, 0; @p bra SKIP; " + sends + "SKIP: }"


@gluon.jit
def message(address: Value, barrier: Value, words: Values, rank: Value) -> Values:
    return (_in_block(address, rank), _in_block(barrier, rank)) + words


@gluon.jit
def send(messages: Values, enabled: Value) -> None:
    """Store each `message` into its block of the cluster, counting the bytes on that block's barrier.

    The hardware cannot predicate these, so they share one branch. It is hidden from the compiler, which might
    otherwise copy neighbouring warp-wide instructions into both of its sides.
    """
    operands = (enabled.to(gl.int32),)
    for index in gl.static_range(len(messages)):
        operands += messages[index]
    _run(_sends(len(messages), len(messages[0]) - 2), operands)


@gluon.jit
def expect_bytes(barrier: Value, count: Value, enabled: Value) -> None:
    _run(_if_set(1, "mbarrier.arrive.expect_tx.shared.b64 _, [$2], $3"), (enabled.to(gl.int32), barrier, count))


@gluon.constexpr_function
def _bounded(attempt: str, tries: int) -> str:
    """Repeat until the attempt branches to DONE. It may use the registers p and v."""
    count = f"add.u32 n, n, 1; setp.lt.u32 p, n, {tries}; @p bra AGAIN; trap;"
    return "{ .reg .pred p; .reg .b32 n, v; mov.u32 n, 0; AGAIN: " + attempt + count + " DONE: }"


@gluon.jit
def await_phase(barrier: Value, parity: Value, SUSPENDS: gl.constexpr) -> None:
    """Before Hopper a thread can only spin."""
    TRY: gl.constexpr = "mbarrier." + ("try" if SUSPENDS else "test") + "_wait.parity.shared.b64 p, [$1], $2;"
    _run(_bounded(TRY + " @p bra DONE;", MAX_BARRIER_TRIES if SUSPENDS else MAX_BARRIER_TESTS), (barrier, parity))


@gluon.jit
def count_as_warp(counter: Value) -> None:
    """Add one in global memory, and so release what all lanes have done."""
    sync_warp()
    INSTRUCTION: gl.constexpr = _if_set(1, "red.release.gpu.global.add.s32 [$2], 1")
    operands = ((thread_index() % 32 == 0).to(gl.int32), counter)
    gl.inline_asm_elementwise(INSTRUCTION, "=r,r,l", operands, gl.int32, False, 1)


@gluon.jit
def await_count(counter: Value, count: Value) -> None:
    """Both may wrap around."""
    TRY: gl.constexpr = "ld.acquire.gpu.global.s32 v, [$1]; sub.s32 v, v, $2; setp.ge.s32 p, v, 0; @p bra DONE;"
    gl.inline_asm_elementwise(_bounded(TRY, MAX_POLLS), "=r,l,r", (counter, count), gl.int32, False, 1)
    sync_warp()


@gluon.jit
def await_turn() -> None:
    """For a block of two warpgroups: wait until the other has passed the turn."""
    _run("bar.sync $1, 256;", (1 + warp_index() // 4,))


@gluon.jit
def pass_turn() -> None:
    _run("bar.arrive $1, 256;", (2 - warp_index() // 4,))


@gluon.jit
def await_earlier_products() -> None:
    """All of `wgmma`'s but the latest. Newer Tritons add a block's barrier to their own wait."""
    _run("wgmma.wait_group.sync.aligned 1;", ())
