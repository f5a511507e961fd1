"""The candidates that a model can reach, each with its cut, worked out before any training."""

import math
from dataclasses import replace

from calfnet.models.detector import Detector, size_of
from calfnet.pruning.groups import say_whole_blocks
from calfnet.pruning.layers import scale_names
from calfnet.pruning.prune import outline
from calfnet.pruning.settings import ALIGNMENT, Cut, parts_of
from calfnet.sweep.recipe import Candidate, Goal, Search

Plan = dict[Candidate, Cut]


def plan_cuts(model: Detector, search: Search, goal: Goal) -> Plan:
    """Refuses an sp that no candidate reaches. Those that need more dropped are left out.

    Widths are aligned for the runtime, unless only finer steps reach the candidate's sp.
    """
    say_whole_blocks(model.network)
    gflops, scales = size_of(model)["gflops"], {*scale_names(model.network), "blocks"}
    drops = tuple(drop for drop in search.drop if parts_of(drop) <= scales) or search.drop
    least = math.ceil(100 * gflops / goal.max_gflops) / 100 if goal.max_gflops else 1
    is_asked = search.sp != Search.sp
    search = replace(search, drop=drops, sp=tuple(max(sp, least) for sp in search.sp))
    roundings = (
        [search.round] if search.round else [*[ALIGNMENT[goal.runtime]] * goal.is_timed, Cut.round]
    )
    pruners = {drop: outline(model, drop) for drop in drops}

    def cut_of(candidate: Candidate, rounding: int) -> Cut:
        return replace(search.cut(candidate), round=rounding, of_gflops=gflops)

    plan: Plan = {}
    for candidate in search.candidates():
        for cut in (cut_of(candidate, rounding) for rounding in roundings):
            if cut.sp <= pruners[candidate.drop].most_sp(cut):
                plan.setdefault(candidate, cut)
    if not plan or (is_asked and max(search.sp) > max(plan).sp):
        hardest = cut_of(max(search.candidates()), roundings[-1])
        max(pruners.values(), key=lambda each: each.most_sp(hardest)).check(hardest)
    return plan
