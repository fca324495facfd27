"""Runs a problem with regions, and so the grid's range of sizes, made smaller or larger."""

import crowdnms
from crowdnms import _core

ONE_LOOP = 2**24


def run_with(problem, region_size, threads=1):
    usual = _core.swap_region_size(region_size), crowdnms.get_num_threads()
    crowdnms.set_num_threads(threads)
    try:
        return problem.run()
    finally:
        _core.swap_region_size(usual[0])
        crowdnms.set_num_threads(usual[1])
