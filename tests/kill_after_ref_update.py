"""usage: kill_after_ref_update.py N ARGUMENT...

Run git-speculate with the ARGUMENTs, and send it SIGKILL immediately after its Nth ref update.
"""

import itertools
import os
import signal
import sys

from git_speculate.cli.main import main
from git_speculate.repo.objects import ObjectStore

fatal_update_number = int(sys.argv.pop(1))
update_counter = itertools.count(1)
original_swap = ObjectStore.compare_and_swap_ref


def swap_ref_and_kill(*arguments):
    was_updated = original_swap(*arguments)
    if next(update_counter) == fatal_update_number:
        os.kill(os.getpid(), signal.SIGKILL)
    return was_updated


ObjectStore.compare_and_swap_ref = swap_ref_and_kill
main()
