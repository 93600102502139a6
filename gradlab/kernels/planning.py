"""Launch shapes by rule. The size of a set chooses among five methods, each with its cuda/sweep_*.cuh."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from gradlab.backend import cuda
from gradlab.kernels.gpu import ceil_div
from gradlab.kernels.tiling import WARP, Cut, Job, Plan

PACK_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32)  # few, because each is compiled apart
_MOST_IN_CLUSTER = 8  # blocks, on every card that has clusters
_LEAST_RAGGED = 16  # packs in a segment, of which two are partly another's
# Bytes in a plane, with whole packs and without. Shorter ones share too many cache lines with other channels.
_LEAST_PLANE = {True: 256, False: 2048}
_LEAST_FOLDED = 1 << 20  # elements. Smaller tensors are better off with one launch


@lru_cache(maxsize=4096)
def plan(job: Job) -> Plan:
    sets, full = job.sets, job.pack_bytes == cuda.ALIGNMENT
    if sets.layout == "COLUMNS":
        return _bands(replace(job, banded=True)) or _two_passes((job.pack_bytes < 8 and _folded(job)) or job)
    if sets.layout != "ROWS" and sets.count * sets.segments >= 2**32:
        raise ValueError("On the GPU a norm takes fewer than 2³² samples times channels. Split the batch.")
    if (
        sets.interleaved
        and sets.length * job.dtype.itemsize < _LEAST_PLANE[full]
        and (folded := _folded(job))
    ):
        return (full and _in_registers(job, 512)) or _two_passes(folded)
    wide = replace(job, ragged=True)
    wide = job if full or wide.length < _LEAST_RAGGED else wide
    # A block of 1,024 threads has its processor to itself, which then idles while the block reduces.
    return (
        _in_registers(job, 512)
        or _cluster(job)
        or _relay(wide)
        or _in_registers(job, 1024)
        or _two_passes(wide)
    )


def _folded(job: Job) -> Job | None:
    width = job.sets.count * job.sets.length
    if width >= 2**24 or width * job.sets.segments < _LEAST_FOLDED:
        return None
    sets = job.sets.folded(16 if job.sets.interleaved else 4)  # wide rows lose nothing by whole sectors
    return replace(job, sets=sets, ragged=sets.missing > 0)


def _in_registers(job: Job, most_threads: int) -> Plan | None:
    cut = _even_cut(job)
    if cut.slots > min(most_threads, _threads_per_processor(job)):
        return None
    lanes = _power_of_two(cut.slots)
    threads = max(lanes, 256 if job.accumulates else 128)
    resident = _threads_per_processor(job) // threads
    blocks = ceil_div(job.sets.count, threads // lanes)
    if job.accumulates:
        blocks = min(blocks, resident * job.card.processors)
    whole = cut.whole and lanes == cut.slots and job.sets.count % (threads // lanes) == 0
    settings = job.settings(
        "IN_REGISTERS", cut, threads, resident, WHOLE=whole, LANES=lanes, PERSISTENT=job.accumulates
    )
    return Plan(settings, [(blocks, job.tiling(cut))], cut, blocks)


def _cluster(job: Job) -> Plan | None:
    """Up to eight blocks for a set. Each is small enough for a processor to hold two."""
    card, sets = job.card, job.sets
    if not _suits_ring(job) or sets.layout == "ROWS":  # rows need more registers than so many threads have
        return None
    cuts = (job.cut(strip, packs) for strip in (32, 16, 8) for packs in range(1, 16 // job.inputs + 1))
    cut = min(cuts, key=lambda cut: cut.slots * _tile_cost(cut))
    bytes_per_thread = cut.packs * job.inputs * job.pack_bytes
    most_threads = min(512, int(0.36 * card.shared_memory) // bytes_per_thread)
    # A few sets should fill the card too.
    fewest = min(max(2, card.processors // sets.count), _MOST_IN_CLUSTER)
    shapes = [
        (blocks, WARP * ceil_div(cut.slots, WARP * blocks)) for blocks in range(fewest, _MOST_IN_CLUSTER + 1)
    ]
    shapes = [(blocks, threads) for blocks, threads in shapes if threads <= most_threads]
    if not shapes:
        return None
    blocks, threads = min(shapes, key=lambda shape: shape[0] * (shape[1] + 8))  # few blocks, few idle threads
    shared = threads * bytes_per_thread
    resident = min(card.shared_memory // (shared + 2048), 768 // threads)
    whole = cut.whole and cut.slots == blocks * threads
    settings = job.settings("CLUSTER", cut, threads, resident, WHOLE=whole, STAGES=1, CLUSTER_BLOCKS=blocks)
    return Plan(settings, [(sets.count * blocks, job.tiling(cut))], cut, sets.count, shared=shared)


def _relay(job: Job) -> Plan | None:
    """One block on each processor, with room in its ring for at least three tiles a thread."""
    if not _suits_ring(job):
        return None
    threads = 512 if job.accumulates or job.ragged else 256  # few threads spend the least on their fixed work
    if job.accumulates and job.ragged:  # masks and single weights take registers too
        threads = 288
    room, bytes_per_pack = job.card.shared_memory - 4096, threads * job.inputs * job.pack_bytes
    most_packs = room // (3 * bytes_per_pack)
    if job.accumulates:
        most_packs = min(most_packs, job.packs_in(64 if job.ragged else 32))

    def teams_for(cut: Cut) -> int:
        return job.even_teams(min(job.sets.count, job.card.processors // ceil_div(cut.slots, threads)))

    def work(cut: Cut) -> float:
        return ceil_div(job.sets.count, teams_for(cut)) * _tile_cost(cut)

    cuts = (job.cut(strip, packs) for strip in (32, 16, 8) for packs in range(1, most_packs + 1))
    cut = min(filter(teams_for, cuts), key=work, default=None)
    if cut is None:
        return None
    teams = teams_for(cut)
    lanes = WARP * ceil_div(cut.slots, WARP * (job.card.processors // teams))
    blocks = ceil_div(cut.slots, lanes)
    stages = min(5, room // (cut.packs * bytes_per_pack))
    whole = cut.whole and cut.slots % WARP == 0
    settings = job.settings(
        "RELAY", cut, threads, 1, WHOLE=whole, STAGES=stages, COURIERS=stages - 1, STREAMED=job.streamed
    )
    launch = teams * blocks, job.tiling(cut, lanes=lanes, blocks=blocks)
    mail, shared = job.mail(job.sets.count * blocks), stages * cut.packs * bytes_per_pack
    return Plan(settings, [launch], cut, teams, mail, shared)


def _bands(job: Job) -> Plan | None:
    """One block on each processor, in teams that each hold most of a band of columns."""
    card, threads, tile_bytes = job.card, 256, 16 << 10
    if card.arch < 90 or job.pack_bytes < cuda.ALIGNMENT or not job.reduces:
        return None
    packs = tile_bytes // (threads * job.inputs * job.pack_bytes)
    stages = (card.shared_memory - (14 << 10)) // tile_bytes  # the rest is for the exchange

    def choices(strip: int) -> Iterator[tuple[float, int, int, int]]:
        """The time in tiles, and the strip, teams and blocks of a team that give it."""
        bands, tiles = job.length // strip, ceil_div(job.cut(strip, packs).slots, threads)
        if job.length % strip or tiles < 4 or bands * tiles < card.processors:
            return  # the bands would split cache lines, or be too small to pay for their exchanges
        for teams in range(1, min(bands, card.processors) + 1):
            blocks = min(tiles, card.processors // teams)
            count = ceil_div(tiles, blocks)
            if count <= 4 * stages:  # where less waits in shared memory, two passes are as fast
                # Another team hides some of the exchange, and so do second reads.
                waits = max(count - stages, 3 if teams > 1 else 5) + blocks * strip / 1000
                turn = count + count / job.inputs + waits
                narrow = 1 + (1 - teams / bands) / strip  # DRAM is quickest when whole rows are read together
                yield ceil_div(bands, teams) * turn * narrow, strip, teams, blocks

    best = min([*choices(16), *choices(8)], default=None)
    if best is None:
        return None
    _, strip, teams, blocks = best
    cut = job.cut(strip, packs)
    tiles = ceil_div(cut.slots, threads)
    stages = min(stages, tiles // blocks)
    whole = cut.whole and cut.slots % threads == 0
    settings = job.settings("BANDS", cut, threads, 1, WHOLE=whole, STAGES=stages, STREAMED=job.streamed)
    launch = teams * blocks, job.tiling(cut, sets=job.length // strip, blocks=blocks, tiles=tiles)
    mail = job.mail((job.sets.length + job.length // strip) * blocks)  # a box for each column, and a baton
    return Plan(settings, [launch], cut, teams, mail, stages * tile_bytes)


def _two_passes(job: Job) -> Plan:
    sets, threads = job.sets, 256
    resident = _threads_per_processor(job) // threads
    capacity = resident * job.card.processors
    if sets.layout == "COLUMNS":
        strip = min(_power_of_two(job.length), WARP)
        packs = min(job.packs_in(64), _power_of_two(ceil_div(sets.segments, threads // strip)), 32)
        cut, count, totals = job.cut(strip, packs), ceil_div(job.length, strip), sets.length
    else:
        cut, count, totals = _even_cut(job), sets.count, sets.count
    each = sets.length // sets.groups if sets.positions else 1  # columns of a set
    tiles = ceil_div(cut.slots, threads)
    blocks = min(tiles, max(1, capacity // count)) if sets.layout == "COLUMNS" else tiles
    teams = (
        job.even_teams(min(count, max(job.vec * job.ragged, 1, capacity // blocks)))
        if job.accumulates
        else count
    )
    lanes = min(threads, _power_of_two(ceil_div(blocks * each, 4)))  # that join the parts of one set
    summarise, join, write = (
        (teams * blocks, job.tiling(cut, phase=0, sets=count, blocks=blocks, tiles=tiles)),
        (
            ceil_div(totals // each, threads // lanes),
            job.tiling(cut, phase=1, sets=count, blocks=blocks * each, lanes=lanes),
        ),
        (count * tiles, job.tiling(cut, phase=2, sets=count, blocks=tiles)),
    )
    settings = job.settings(
        "TWO_PASSES", cut, threads, resident, WHOLE=cut.whole and cut.slots % threads == 0
    )
    if not job.reduces:
        return Plan(settings, [write], cut, teams)
    if blocks == 1 and not sets.positions:  # a part is the total
        return Plan(settings, [summarise, write], cut, teams, job.mail(totals))
    return Plan(settings, [summarise, join, write], cut, teams, job.mail(totals * (blocks + 1)))


def _suits_ring(job: Job) -> bool:
    """Whether there is a reduction to wait for, and the copy engine can bring the tiles: see ring.cuh."""
    return job.reduces and job.card.arch >= 90 and job.pack_bytes >= cuda.ALIGNMENT and job.length >= 16


def _tile_cost(cut: Cut) -> float:
    """A tile's time in the ring, counted in packs. Its fixed work is about two, and a strip is one copy."""
    return (cut.packs + 2) * (1 + 1 / cut.strip)


def _threads_per_processor(job: Job) -> int:
    """1,024 leaves a thread 64 registers, and 512 twice that."""
    return 512 if job.accumulates or job.sets.layout == "COLUMNS" else 1024


def _even_cut(job: Job) -> Cut:
    """Tiles of up to 32 registers, with few threads idle and few packs absent."""
    # A strip should fill a 32-byte sector, unless that leaves its threads too little to do.
    narrowest = min(32 // job.pack_bytes, 8, _power_of_two(job.length) // 4)

    def cost(cut: Cut) -> float:
        slots = _power_of_two(cut.slots) if cut.slots < 1024 else cut.slots
        requests = 1 + 16 / (cut.strip * job.pack_bytes)  # short strips make more, and smaller ones
        return slots * (cut.packs * job.vec + 12) * requests  # a thread's fixed work is about 12 elements

    strips = [strip for strip in (32, 16, 8, 4, 2, 1) if strip >= narrowest]
    pack_counts = [packs for packs in PACK_COUNTS if packs <= job.packs_in(32)]
    return min((job.cut(strip, packs) for strip in strips for packs in pack_counts), key=cost)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
